"""The run folder: what ranks and launchers write, and readers read. It uses the standard library only."""
