"""Federated learning that nobody has to take on trust.

The public Python interface is what `fedledger.lab` and `fedledger.auditor` export.
"""

import os

# eth-hash would otherwise prefer a Keccak that takes ten times as long on the short inputs of a chain.
os.environ.setdefault("ETH_HASH_BACKEND", "pysha3")
