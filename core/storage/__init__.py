"""Files on disk or in an object store: the round store, the run directory and crash-safe writes."""
