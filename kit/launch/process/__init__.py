"""The job's processes: their start, their output, their signals and their end."""
