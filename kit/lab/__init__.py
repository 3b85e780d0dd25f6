"""What the notebooks need: their parameters, their experiments, and ways to run, render and open them."""
