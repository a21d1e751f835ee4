"""Writes the report."""

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedledger.auditor.queries import Queries
from fedledger.auditor.report.charts import COLOURS
from fedledger.auditor.report.contents import contents
from fedledger.auditor.target import Target
from fedledger.auditor.verdict import Verdict
from fedledger.disk import write_durably
from fedledger.errors import BadInput, Failure
from fedledger.rows import ether, one_line

_START = b"<!doctype html><!-- fedledger report -->"


def require_free(path: Path) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_START)):
        raise BadInput(f"{path} exists and is no report, so it is not overwritten; name another file")


def write_report(path: Path, target: Target, verdict: Verdict, queries: Queries | None = None) -> None:
    """A run that fails its audit may be past reading, and then the page has only the verdict."""
    require_free(path)
    try:
        found = contents(queries or Queries(target), verdict)
    except Failure:
        if verdict.fault is None:
            raise
        found = {"trail": None}
    pages = Environment(
        loader=PackageLoader("fedledger.auditor.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"plain": one_line, "ether": ether}
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    page = pages.get_template("report.html").render(found, verdict=verdict, colours=COLOURS, written=written)
    write_durably(path, _START + page.encode())
