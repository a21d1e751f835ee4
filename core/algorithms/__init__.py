"""What a federation learns: the `Algorithm` interface, its factory, and FedAvg."""
