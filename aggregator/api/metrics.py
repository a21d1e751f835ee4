"""The status as Prometheus metrics. `/metrics` needs no signature, so these come from the chain alone.

Sites therefore go by their index, and there are no test metrics: only members may read the names and the records.
"""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedledger.contracts.ledger import Ledger
from fedledger.contracts.status import PublicStatus
from fedledger.reporting.status import FederationStatus, RunPhase


class StatusCollector(Collector):
    """Gives Prometheus the public part of `fedledger status`."""

    def __init__(self, ledger: Ledger) -> None:
        self._status = PublicStatus(ledger)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The gauges of the federation, and then those of each site."""
        status = self._status.read()
        phases = GaugeMetricFamily("fedledger_phase", "1 for the federation's phase", labels=["phase"])
        for phase in RunPhase:
            phases.add_metric([phase], phase is status.phase)
        yield phases
        yield GaugeMetricFamily("fedledger_round", "The open round, or else the last", status.round)
        yield GaugeMetricFamily("fedledger_trained_rounds", "Rounds that count towards the agreed", status.trained)
        yield GaugeMetricFamily("fedledger_agreed_rounds", "Rounds that are agreed", status.rounds or 0)
        yield GaugeMetricFamily(
            "fedledger_approved_round", "The last round that most auditors approved", status.approved
        )
        yield GaugeMetricFamily("fedledger_amendment_proposed", "1 while one awaits adoption", bool(status.proposal))
        yield from _site_gauges(status)


def _site_gauges(status: FederationStatus) -> list[GaugeMetricFamily]:
    def gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"fedledger_site_{name}", about, labels=["node", *labels])

    state = gauge("state", "1 for the site's state", "state")
    last_round = gauge("last_round", "The last round that the site answered, or 0")
    last_heard = gauge("last_heard_timestamp_seconds", "When the chain recorded that round")
    last_reason = gauge("last_reason_round", "The last round that the site did not shape, and why", "reason")
    for site in status.sites:
        node = str(site.index)
        state.add_metric([node, site.state], 1)
        last_round.add_metric([node], site.last_round or 0)
        if site.last_heard:
            last_heard.add_metric([node], site.last_heard.timestamp())
        if site.last_reason and site.last_reason_round:
            last_reason.add_metric([node, site.last_reason.turnout], site.last_reason_round)
    return [state, last_round, last_heard, last_reason]
