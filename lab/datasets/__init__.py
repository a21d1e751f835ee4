"""Built-in data sets, the ways to share them out, and a small network for each."""
