"""One module for each kind of finding. `kit.diagnose.attempts` lists the rules in the order in which they are tried."""
