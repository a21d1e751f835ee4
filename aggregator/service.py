"""`fedledger aggregator`: the round loop behind its server."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.loop import Aggregator
from fedledger.aggregator.server import Server
from fedledger.contracts import selection
from fedledger.contracts.values import Status
from fedledger.errors import BadInput
from fedledger.progress import Progress, silent
from fedledger.wire.addresses import require_safe
from fedledger.wire.patience import Poller, patiently
from fedledger.wire.server import Listener, serve


@contextmanager
def serving(aggregator: Aggregator, key: LocalAccount, listener: Listener, public_url: str | None) -> Iterator[str]:
    """Announces the URL on chain, where members look for it."""
    if public_url is None and listener.host in ("0.0.0.0", "::"):
        raise BadInput(f"members cannot dial {listener.host}; give the address that they should use with --url")
    with serve(Server(aggregator).app(), listener) as bound:
        url = require_safe(public_url or bound)
        if url != aggregator.trail.url:
            patiently(lambda: aggregator.trail.federation.send(key, "announce", url))
        yield url


def run_rounds(aggregator: Aggregator, progress: Progress) -> None:
    """Runs the rounds, and waits out any outage. Whatever else stops it is announced on chain."""

    def attempt() -> None:
        _await_nodes(aggregator, progress)
        aggregator.run(aggregator.await_answers, progress)

    with aggregator.announcing_failure():
        patiently(attempt)


def await_overturn(aggregator: Aggregator) -> None:
    """An overturn, an extension or a reorganisation opens a finished run again."""
    trail, poller = aggregator.trail, Poller(shortest=1.0)
    while True:
        patiently(trail.refresh)
        if not trail.finished:
            run_rounds(aggregator, silent)
        poller.wait(trail.changes)


def _await_nodes(aggregator: Aggregator, progress: Progress) -> None:
    """Waits for the nodes to join, or to accept new officials: for all, or for one deadline after a quorum has."""
    trail, terms = aggregator.trail, aggregator.archive.agreement.terms
    short_at, poller = time.monotonic(), Poller(longest=5.0)
    trail.refresh()
    while not trail.finished and (not trail.rounds or trail.rounds[-1].appointment < trail.appointment):
        ready = len(selection.consenting(trail, trail.block))
        expected = sum(node.status is Status.ACTIVE for node in trail.nodes) if trail.rounds else terms.nodes
        progress("Waiting for nodes", ready, expected)
        if ready < terms.quorum_of(min(terms.round_size, expected)):
            short_at = time.monotonic()
        if ready == expected or time.monotonic() - short_at >= terms.deadline_seconds:
            return
        poller.wait(trail.changes)
        trail.refresh()
