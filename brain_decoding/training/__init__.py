"""The training stages of a run, its directory, and resuming."""
