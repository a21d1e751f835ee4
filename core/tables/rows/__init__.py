"""Sites that hold the same columns of different people, and share only masked sums."""
