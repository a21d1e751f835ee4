"""The default `sybil` screen: copied updates and shared data sets."""
