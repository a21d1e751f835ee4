"""The Solidity contracts, their client, and the embedded chain."""
