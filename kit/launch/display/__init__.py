"""What a display is told while the job runs, and the one for a terminal."""
