"""The schema of `federation.toml`, and how settings files are read and checked."""
