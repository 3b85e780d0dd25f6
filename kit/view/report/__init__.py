"""The report and the comparison, and their parts."""
