"""Writes the report."""

import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedledger.auditor.queries import Queries
from fedledger.auditor.report.charts import COLOURS
from fedledger.auditor.report.contents import contents
from fedledger.auditor.verdict import Verdict
from fedledger.disk import write_durably
from fedledger.errors import BadInput, Failure
from fedledger.rows import ether, one_line

log = logging.getLogger(__name__)

_START = b"<!doctype html><!-- fedledger report -->"


def require_free(path: Path) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_START)):
        raise BadInput(f"{path} exists and is no report, so it is not overwritten; name another file")


def write_report(path: Path, verdict: Verdict, queries: Queries | None) -> None:
    """Writes the verdict and the trail that it is about. A run that fails its audit may be past reading, and then the
    page has only the verdict."""
    require_free(path)
    found: dict[str, Any] = {"trail": None}
    try:
        if queries:
            found = contents(queries, verdict)
    except Failure as error:
        if verdict.fault is None:
            raise
        log.warning("the report has only the verdict, since the run cannot be read: %s", error)
    _write(path, "report.html", **found, verdict=verdict, colours=COLOURS)


def write_unchecked(path: Path, cause: str) -> None:
    """Writes a page that says that the audit could not be done, and why."""
    require_free(path)
    _write(path, "unchecked.html", cause=cause)


def _write(path: Path, template: str, **values: Any) -> None:
    pages = Environment(
        loader=PackageLoader("fedledger.auditor.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"plain": one_line, "ether": ether}
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    write_durably(path, _START + pages.get_template(template).render(values, written=written).encode())
