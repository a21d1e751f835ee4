"""Federated learning that nobody has to take on trust.

The public Python interface is `fedledger.lab.run_federation` and `fedledger.auditor.verify`.
"""
