"""Loads the user's own Python files, and finds and hashes all of them for the agreement."""
