"""The default `backdoor` screen: trigger inversion on each node's recent updates."""
