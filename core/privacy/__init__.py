"""Differential privacy (DP-SGD at the node, the discrete Gaussian at the aggregator) and leakage defences."""
