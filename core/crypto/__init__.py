"""Merkle trees, EIP-712 signatures, keystores and seeds, built on library primitives."""
