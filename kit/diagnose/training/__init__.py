"""Compares the ranks' fingerprints of their training. Rules word what is found, and views draw it."""
