"""Federated learning that nobody has to take on trust.

The public Python interface is `fedledger.lab.run_federation` and `fedledger.auditor.verify`.
"""

import os

# eth-hash would otherwise prefer a Keccak that takes ten times as long on the short inputs of a chain.
os.environ.setdefault("ETH_HASH_BACKEND", "pysha3")
