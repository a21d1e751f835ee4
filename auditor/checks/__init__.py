"""The named checks that `audit verify` runs."""
