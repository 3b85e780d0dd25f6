"""Where two sets of ranks diverged, and why."""
