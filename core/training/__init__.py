"""Everything that needs torch. Nothing else in the core imports it."""
