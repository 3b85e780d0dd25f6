"""Adds what a training framework knows: the epoch, the step, the hook, and the logged values."""
