"""Anomaly detectors as screens. The aggregator fits one, and auditors run the one that it recorded."""
