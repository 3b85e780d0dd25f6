"""A recording in memory: what every source gives, and all that diagnosis and views look at."""
