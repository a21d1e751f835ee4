"""The learning behind screens. The aggregator fits a detector, and auditors run the one that it recorded."""
