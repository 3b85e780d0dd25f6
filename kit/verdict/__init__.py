"""Verdicts and findings, and their text."""
