"""The trail as one self-contained HTML page, for people who do not read JSON."""
