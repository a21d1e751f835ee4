"""Provisioning: the owner writes a kit for each party, then deploys the federation and admits them as they enrol."""
