"""Keys, signed messages and HTTP."""
