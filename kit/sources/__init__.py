"""Reads run folders, logs and Flight Recorder dumps into the model, and writes the model out for Perfetto."""
