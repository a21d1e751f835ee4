"""Keeps a run's report.html true: an earlier page never stands for a run that has since gone on or failed."""

import logging
from types import TracebackType
from typing import Self

from fedledger.auditor.queries import Queries
from fedledger.auditor.verdict import Verdict
from fedledger.errors import BadInput
from fedledger.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)


class ReportKeeper:
    """Writes the report if it is `wanted`. As a context, it withdraws an earlier one when the run fails without one.

    The page's module is imported only when it is needed, since it loads matplotlib.
    """

    def __init__(self, folder: RunDirectory, wanted: bool) -> None:
        self._folder = folder
        self._wanted = wanted
        self._written = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        # Bad input changes nothing in the run. The error's text may quote a site's data, and the page is passed on.
        if isinstance(error, Exception) and not isinstance(error, BadInput) and not self._written:
            try:
                self.withdraw("the run stopped with an error, which `fedledger run` printed")
            except (BadInput, OSError) as refusal:
                log.warning("%s is out of date, and could not be replaced: %s", self._folder.report, refusal)

    def withdraw(self, cause: str) -> None:
        """Replaces any earlier report with a page that says why there is none."""
        if self._folder.deployed and self._folder.report.exists():
            from fedledger.auditor.report.page import write_unchecked

            write_unchecked(self._folder.report, cause)

    def write(self, verdict: Verdict, queries: Queries) -> None:
        """Writes the report of this audit."""
        if self._wanted:
            from fedledger.auditor.report.page import write_report

            write_report(self._folder.report, verdict, queries)
            self._written = True
