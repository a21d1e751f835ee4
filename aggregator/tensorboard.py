"""Each round's figures, as TensorBoard scalars."""

from pathlib import Path

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput
from fedledger.privacy.accounting import MICRO
from fedledger.protocol.round_record import UpdateStatus


class Scalars:
    """Writes each round's metrics to a TensorBoard folder."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise BadInput("--tensorboard needs TensorBoard; run pip install tensorboard") from None
        self._open = lambda: Writer(str(folder))
        self._writer: Writer | None = None
        self._written = 0

    def write(self, verified_store: VerifiedStore) -> None:
        """Writes the standing rounds that this process has not written yet."""
        self._writer = self._writer or self._open()
        for round in verified_store.ledger.line:
            if round.number <= self._written:
                continue
            assert round.outcome
            record = verified_store.record(round.number)
            scalars = {f"test/{name}": value for name, value in record.metrics.items()}
            scalars |= {
                f"nodes/{status.name.lower()}": len(round.nodes(status))
                for status in (UpdateStatus.INCLUDED, UpdateStatus.EXCLUDED)
            }
            scalars["privacy/epsilon"] = round.outcome.epsilon / MICRO or None
            for node, metrics in record.reports.holdout.items():
                scalars |= {f"self-reported {name}/node {node}": value for name, value in metrics.items()}
            for tag, value in scalars.items():
                if value is not None:
                    self._writer.add_scalar(tag, value, round.number)
            self._written = round.number
        self._writer.flush()
