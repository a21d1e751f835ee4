"""A failed check in words."""

import re

from fedledger.auditor.verdict import Verdict
from fedledger.reporting.rows import counted

_BYTES = re.compile(r"""\bb'(?:[^'\\]|\\.)*'|\bb"(?:[^"\\]|\\.)*\"""")


def fault_in_words(verdict: Verdict) -> tuple[str, str]:
    """The failed check's cause without any raw bytes, and a sentence on how far the audit came."""
    fault = verdict.fault
    assert fault
    cause = _BYTES.sub("(bytes not shown)", fault.cause)
    if not verdict.rounds:
        return cause, "The audit stopped before any round had passed."
    passed = counted(verdict.rounds, "round")
    if 0 < verdict.last_round < fault.round:
        return cause, f"The {passed} before it passed, and nothing after it was checked."
    return cause, f"This check is on the run as a whole, and came after {passed} had been checked one by one."
