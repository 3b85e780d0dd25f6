"""Starts the ranks, watches them, and reaps them."""
