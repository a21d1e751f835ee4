"""Where the simulated nodes train: in worker processes or on a Ray cluster."""
