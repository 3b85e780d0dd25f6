"""Jobs that ranktrace did not start. Each source reads its evidence, judges it and states its limits."""
