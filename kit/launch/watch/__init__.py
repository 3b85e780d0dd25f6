"""Reads a running job's traces, and acts on what is found."""
