"""Fingerprints of weights, batches and step times. It issues no collective, never waits, and draws no random number."""
