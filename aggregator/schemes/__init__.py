"""How a round's updates are combined: by a robust rule, under central privacy, or by secure aggregation."""
