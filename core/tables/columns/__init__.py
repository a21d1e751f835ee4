"""Sites that hold different columns of the same people, matched by private set intersection."""
