"""Gradient-boosted trees from exact integer histograms, whoever holds the rows."""
