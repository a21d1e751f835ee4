"""`fedledger aggregator`: the round loop behind its server."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.loop import POLL_SECONDS, Aggregator
from fedledger.aggregator.server import Server
from fedledger.contracts.values import Status
from fedledger.errors import BadInput, Unreachable
from fedledger.progress import Progress, silent
from fedledger.wire.addresses import require_safe
from fedledger.wire.patience import patiently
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
    def attempt() -> None:
        _await_nodes(aggregator, progress)
        aggregator.run(aggregator.await_answers, progress)

    patiently(attempt)


def await_overturn(aggregator: Aggregator) -> None:
    """An overturn, an extension or a reorganisation opens a finished run again."""
    while True:
        with suppress(Unreachable):
            aggregator.trail.refresh()
        if not aggregator.trail.finished:
            run_rounds(aggregator, silent)
        time.sleep(1)


def _await_nodes(aggregator: Aggregator, progress: Progress) -> None:
    """Round 1 opens once all nodes have joined, or one deadline after a quorum of them had."""
    trail, terms = aggregator.trail, aggregator.archive.agreement.terms
    short_at = time.monotonic()
    while not trail.rounds:
        trail.refresh()
        active = sum(node.status is Status.ACTIVE for node in trail.nodes)
        progress("Waiting for nodes", active, terms.nodes)
        if active < terms.quorum_of(terms.round_size):
            short_at = time.monotonic()
        if active == terms.nodes or time.monotonic() - short_at >= terms.deadline_seconds:
            return
        time.sleep(POLL_SECONDS)
