"""Pictures of a run's replicas, batches and step times."""
