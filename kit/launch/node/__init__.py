"""What a job's launchers share: the run folder, the watch on each node, and notices."""
