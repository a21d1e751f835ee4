"""Federations on CSV files: boosted trees, linear models and statistics, by rows or by columns."""
