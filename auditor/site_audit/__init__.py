"""Site audits: an auditor replays a node's turns on its records, and tests the records, where they can be read."""
