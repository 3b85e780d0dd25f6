"""Whether the ranks can ever move again: the wait graph, and the decider."""
