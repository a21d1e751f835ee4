"""Replays a federation, and answers questions about it."""

from fedledger.auditor.verdict import Verdict, VerificationFailed
from fedledger.auditor.verifier import verify

__all__ = ["Verdict", "VerificationFailed", "verify"]
