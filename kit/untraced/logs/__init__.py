"""Reads the console output of a job that was not traced."""
