"""The formats that parties exchange and store: the agreement, updates, submissions and round records."""
