"""The round loop and its server. `screens`, `rules` and `step` compute a round, and touch no chain or disk."""
