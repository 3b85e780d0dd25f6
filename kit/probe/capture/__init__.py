"""Intercepts torch's collectives, and follows each to its end. Imported only once the script has imported torch."""
