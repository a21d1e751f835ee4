"""A federation's status with what only members may read: the sites' names, the metrics and the reasons in full."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.queries import Queries
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.status import PublicStatus
from fedledger.errors import Failure
from fedledger.reporting.absence import Reason, Turnout
from fedledger.reporting.status import FederationStatus, SiteStatus
from fedledger.storage.status_file import HEARTBEAT_SECONDS, SavedStatus, StatusFile
from fedledger.transport.retry import Poller

log = logging.getLogger(__name__)

# Keeping the status takes at most this share of a party's time.
_TIME_SHARE = 0.02
_LAST_UPDATE_SECONDS = 10
_AGGREGATOR_SECONDS = 5


class StatusReader:
    """Reads the status again and again, as far as the caller may. What it has once learnt, it asks for no more.

    `names` are the sites' names in the caller's own config, and `connect` gives a ledger that nothing else uses.
    """

    def __init__(
        self,
        target: FederationLocator,
        names: Sequence[str] = (),
        connect: Callable[[], Ledger] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._target = target
        self._connect = connect or target.ledger
        self._clock = clock
        self._names = dict(enumerate(names))
        self._queries: Queries | None = None
        self._asking: threading.Thread | None = None
        self._store_trouble: str | None = None
        self._metrics: tuple[int | None, dict[str, float | None]] = None, {}
        self._reasons: dict[tuple[int, int], Reason] = {}

    @cached_property
    def ledger(self) -> Ledger:
        """The trail, as of the last reading."""
        return self._connect()

    @cached_property
    def _public(self) -> PublicStatus:
        return PublicStatus(self.ledger, self._clock)

    def read(self) -> FederationStatus:
        """The status now. If the store cannot be read, it has what the chain shows and what was learnt before."""
        self.ledger.refresh()
        status = self._public.read()
        if self._asking is None or not self._asking.is_alive():
            self._store_trouble = "the aggregator has not answered yet"
            self._asking = threading.Thread(target=self._try_store, args=(status,), daemon=True)
            self._asking.start()
        # An aggregator that does not answer is when the status matters most, so it is not waited for.
        self._asking.join(None if self._target.folder else _AGGREGATOR_SECONDS)
        trouble = self._store_trouble
        warning = f"the metrics and reasons may be behind: {trouble}" if trouble and status.trained else None
        metrics_round, metrics = self._metrics
        sites = [self._named(site) for site in status.sites]
        details = {"metrics_round": metrics_round, "metrics": metrics, "sites": sites, "warning": warning}
        return status.model_copy(update=details)

    def _try_store(self, status: FederationStatus) -> None:
        try:
            self._read_store(status)
        except Failure as error:
            self._queries, self._store_trouble = None, str(error)
        else:
            self._store_trouble = None

    def _read_store(self, status: FederationStatus) -> None:
        ledger = self.ledger
        if self._queries is None or self._queries.verified_store is None:
            self._queries = Queries(self._target, ledger)
        store = self._queries.verified_store
        if store is None:
            return
        self._names |= dict(enumerate(site.name for site in store.agreement.terms.sites))
        if not ledger.tip:
            self._metrics = None, {}
        elif self._metrics[0] != ledger.tip:
            self._metrics = ledger.tip, store.record(ledger.tip).metrics
        for site in status.sites:
            number, public = site.last_reason_round, site.last_reason
            if number is None or public is None or public.turnout is Turnout.SUSPENDED:
                continue
            if (site.index, number) not in self._reasons:
                self._reasons[site.index, number] = self._queries.reason(site.index, number) or public

    def _named(self, site: SiteStatus) -> SiteStatus:
        reason = site.last_reason
        if reason and reason.turnout is not Turnout.SUSPENDED:
            reason = self._reasons.get((site.index, site.last_reason_round or 0), reason)
        return site.model_copy(update={"name": self._names.get(site.index), "last_reason": reason})


class StatusKeeper:
    """Keeps a status file current. `version` gives a number that changes whenever the contract does."""

    def __init__(self, reader: StatusReader, file: StatusFile, version: Callable[[], int] | None = None) -> None:
        self._reader = reader
        self._file = file
        self._version = version or self._changes
        self._saved: SavedStatus | None = None
        self._stopping = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the file in the background until the block ends, and then brings it up to date once more."""
        threads = [threading.Thread(target=work, daemon=True) for work in (self._keep, self._beat)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join(_LAST_UPDATE_SECONDS)

    def _changes(self) -> int:
        self._reader.ledger.refresh()
        return self._reader.ledger.changes

    def _keep(self) -> None:
        poller = Poller(shortest=1.0, longest=5.0)
        while True:
            last_time, started = self._stopping.is_set(), time.thread_time()
            try:
                self._update()
            except Exception as error:
                # The status is a convenience, and must never stop the party that keeps it.
                log.debug("the status was not saved", exc_info=True)
                self._warn(f"this may be out of date: {error}")
            if last_time:
                return
            busy = time.thread_time() - started
            self._stopping.wait(max(poller.pause(self._saved and self._saved.version), min(30, busy / _TIME_SHARE)))

    def _update(self) -> None:
        version = self._version()
        if self._saved is None or self._saved.version != version or self._saved.status.warning:
            saved = SavedStatus(version=version, status=self._reader.read())
            self._file.write(saved)
            self._saved = saved

    def _warn(self, warning: str) -> None:
        earlier = self._saved or self._file.read()
        if earlier and earlier.status.warning != warning:
            self._saved = SavedStatus(version=-1, status=earlier.status.model_copy(update={"warning": warning}))
            try:
                self._file.write(self._saved)
            except OSError as error:
                log.debug("the status was not marked as out of date: %s", error)

    def _beat(self) -> None:
        try:
            while not self._stopping.is_set():
                self._file.beat()
                self._stopping.wait(HEARTBEAT_SECONDS)
            self._file.stop_beating()
        except OSError as error:
            log.warning("`fedledger status` will not see that this party runs: %s", error)
