"""A node: trains on its own data, commits to its update, and uploads it."""
