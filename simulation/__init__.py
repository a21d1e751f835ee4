"""`fedledger run`: the chain, the aggregator, the nodes and an auditor, together."""
