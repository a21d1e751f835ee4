"""Writes the report."""

import logging
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from fedledger.auditor.faults import fault_in_words
from fedledger.auditor.forensics.influence import Influence
from fedledger.auditor.overview import NO_BETTER
from fedledger.auditor.queries import Queries
from fedledger.auditor.report.charts import MARKS
from fedledger.auditor.report.contents import contents
from fedledger.auditor.verdict import Verdict
from fedledger.errors import BadInput, Failure
from fedledger.reporting.absence import spans
from fedledger.reporting.rows import counted, ether, one_line
from fedledger.storage.atomic import write_durably
from fedledger.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

_START = b"<!doctype html><!-- fedledger report -->"
# The longest list that is shown at once, the most details that are printed, and the rounds in one block of the map.
_LIMITS = {"most": 40, "most_printed": 100, "per_block": 15}
_CODE = re.compile(r"`([^`]+)`|(0x[0-9a-fA-F]{40,64})")


def require_free(path: Path) -> None:
    """Refuses a path that holds anything but an earlier report."""
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_START)):
        raise BadInput(f"{path} exists and is no report, so it is not overwritten; name another file")


def write_report(path: Path, verdict: Verdict, queries: Queries | None, influence: Influence | None = None) -> None:
    """Writes the verdict and the trail that it is about. A run that fails its audit may be past reading, and then the
    page has only the verdict."""
    require_free(path)
    found: dict[str, Any] = {"ledger": None}
    try:
        if queries:
            found = contents(queries, verdict)
    except Failure as error:
        if verdict.fault is None:
            raise
        log.warning("the report has only the verdict, since the run cannot be read: %s", error)
    cause, extent = fault_in_words(verdict) if verdict.fault else ("", "")
    words = {"name": _name(path, queries), "cause": cause, "extent": extent, "no_better": NO_BETTER}
    _write(path, "report.html", **found, **words, verdict=verdict, influence=influence, marks=list(MARKS.items()))


def write_unchecked(path: Path, cause: str) -> None:
    """Writes a page that says that the audit could not be done, and why."""
    require_free(path)
    _write(path, "unchecked.html", cause=cause)


def _name(path: Path, queries: Queries | None) -> str:
    """The run's folder or, without one, its contract. A folder that is just called `run` goes with its parent."""
    if queries and not queries.target.folder:
        return f"Federation {queries.ledger.federation.address[:10]}"
    folder = queries.target.folder.path if queries and queries.target.folder else path.resolve().parent
    if not (queries or RunDirectory(folder).deployed):
        return "This run"
    return f"{folder.parent.name}/run" if folder.name == "run" else folder.name


def _marked(text: str) -> Markup:
    """Escaped text, with its commands and addresses set as code."""
    return Markup(_CODE.sub(lambda match: f"<code>{match[1] or match[2]}</code>", str(escape(one_line(text)))))


def _write(path: Path, template: str, **values: Any) -> None:
    pages = Environment(
        loader=PackageLoader("fedledger.auditor.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"plain": one_line, "ether": ether, "spans": spans, "counted": counted, "marked": _marked}
    pages.globals |= _LIMITS
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    write_durably(path, _START + pages.get_template(template).render(values, written=written).encode())
