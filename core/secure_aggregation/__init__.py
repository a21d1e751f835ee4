"""Summing updates that the aggregator cannot read: by pairwise masks, or by homomorphic encryption."""
