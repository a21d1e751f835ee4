"""Replays a federation, and answers questions about it."""

from typing import TYPE_CHECKING, Any

from fedledger.auditor.verdict import Verdict, VerificationFailed

if TYPE_CHECKING:
    from fedledger.auditor.verifier import verify

__all__ = ["Verdict", "VerificationFailed", "verify"]


def __getattr__(name: str) -> Any:
    """`verify` loads every rule and screen, which a query has no need of."""
    if name != "verify":
        raise AttributeError(name)
    from fedledger.auditor.verifier import verify

    return verify
