"""Reads a run folder into the model."""
