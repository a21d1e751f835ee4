"""Whole federations on one machine."""

from fedledger.lab.federation.run import Run, run_federation

__all__ = ["Run", "run_federation"]
