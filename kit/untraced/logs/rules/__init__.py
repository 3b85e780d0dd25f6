"""What can be concluded from a job's console output alone."""
