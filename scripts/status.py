"""`status`: where a federation stands now."""

import json
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.reporting.improvement import in_words
from fedledger.reporting.rows import Row, one_line
from fedledger.scripts.console import commands, complain, say
from fedledger.scripts.options import AddressIfUrl, FolderIfUrl, Json, KeyIfUrl, Run
from fedledger.scripts.output import table

if TYPE_CHECKING:
    from fedledger.reporting.status import FederationStatus, SiteStatus
    from fedledger.scripts.status_source import StatusSource

app = commands()

_MOST_SITES = 40
_MOST_REASONS = 10
_FOLLOW_SECONDS = 1.0


@app.command()
def status(
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", help="Show each change, until the run has finished.")] = False,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
) -> None:
    """Show the phase, the round and its metrics, and each site's state and last reason."""
    from fedledger.scripts.status_source import StatusSource

    source = StatusSource(run, address, key, folder)
    if follow:
        with suppress(KeyboardInterrupt):
            _follow(source, as_json)
    elif as_json:
        print(json.dumps(source.read().model_dump(mode="json"), indent=2))
    else:
        _tell(source.read())


def _follow(source: "StatusSource", as_json: bool) -> None:
    from fedledger.reporting.status import RunPhase
    from fedledger.transport.retry import retry_until_reachable

    shown = None
    while True:
        now = retry_until_reachable(source.read)
        facts = now.model_dump(exclude={"as_of"})
        if facts != shown and as_json:
            print(json.dumps(now.model_dump(mode="json")), flush=True)
        elif facts != shown:
            _tell(now)
            say("")
        if now.phase is RunPhase.FINISHED:
            return
        shown = facts
        time.sleep(_FOLLOW_SECONDS)


def _tell(status: "FederationStatus") -> None:
    say(f"Phase:    {status.phase}" + (f": {one_line(status.waiting_for)}" if status.waiting_for else ""))
    if status.contract:
        say(f"Rounds:   {status.trained} of {status.rounds} done; auditors have approved up to round {status.approved}")
    if status.deadline:
        say(f"Open:     round {status.round}, until {status.deadline:%Y-%m-%d %H:%M:%S} UTC")
    if status.metrics:
        say(f"Metrics:  {one_line(in_words({}, status.metrics))}, after round {status.metrics_round}")
    if status.epsilon is not None:
        say(f"Privacy:  epsilon {status.epsilon:.4g} spent")
    if status.proposal:
        say(f"Proposed: amendment {status.proposal}; `fedledger amendment` shows it")
    if status.contract:
        say(f"Contract: {status.contract}")
    _tell_sites(status.sites)
    if status.warning:
        complain(f"warning: {one_line(status.warning)} (as of {status.as_of:%Y-%m-%d %H:%M:%S} UTC)", "warning")


def _tell_sites(sites: "list[SiteStatus]") -> None:
    """Of very many sites, those with the latest reasons are shown."""
    by_reason = sorted(sites, key=lambda site: -(site.last_reason_round or 0))
    shown = sorted(by_reason[:_MOST_SITES], key=lambda site: site.index)
    if shown:
        rows = [_row(site) for site in shown]
        table(rows, list(rows[0]))
    if len(sites) > len(shown):
        say(f"and {len(sites) - len(shown)} more, which --json lists")
    for site in by_reason[:_MOST_REASONS]:
        if site.last_reason:
            say(one_line(f"{site.name or f'node {site.index}'}, round {site.last_reason_round}: {site.last_reason}"))


def _row(site: "SiteStatus") -> Row:
    return {
        "node": site.index,
        "name": site.name,
        "state": site.state,
        "last answer": f"round {site.last_round}" if site.last_round else None,
        "last heard": _ago(site.last_heard) if site.last_heard else None,
        "amendment": {True: "accepted", False: "declined", None: None}[site.accepts_proposal],
        "last reason": f"{site.last_reason.label} in round {site.last_reason_round}" if site.last_reason else None,
    }


def _ago(moment: datetime) -> str:
    seconds = max(0, int((datetime.now(UTC) - moment).total_seconds()))
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit} ago"
    return f"{seconds} s ago"


if __name__ == "__main__":
    app()
