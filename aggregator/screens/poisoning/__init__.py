"""The default `poisoning` screen: the measured harm of each update."""
