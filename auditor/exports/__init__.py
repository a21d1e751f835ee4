"""Signed statements that tie a weights file to its federation, for people who are no members."""
