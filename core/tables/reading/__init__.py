"""From a CSV file, as people save it, to typed columns."""
