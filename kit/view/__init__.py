"""Views of a run: timeline, explorer, comparison and report. They only read."""
