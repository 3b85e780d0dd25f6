"""Reads run folders, logs and Flight Recorder dumps into the model."""
