"""`ranktrace attach`: samples the stacks of a job that is already running. It only reads, and sends no signal."""
