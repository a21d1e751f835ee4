"""Each round's figures, as TensorBoard scalars."""

from pathlib import Path

from fedledger.accounting import MICRO
from fedledger.contracts.archive import Archive
from fedledger.errors import BadInput
from fedledger.record import Part


class Scalars:
    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise BadInput("--tensorboard needs TensorBoard; run pip install tensorboard") from None
        self._open = lambda: Writer(str(folder))
        self._writer: Writer | None = None
        self._written = 0

    def write(self, archive: Archive) -> None:
        """The standing rounds that this process has not written yet."""
        self._writer = self._writer or self._open()
        for round in (it for it in archive.trail.line if it.number > self._written):
            assert round.outcome
            record = archive.record(round.number)
            scalars = {f"test/{name}": value for name, value in record.metrics.items()}
            scalars |= {f"nodes/{it.name.lower()}": len(round.nodes(it)) for it in (Part.INCLUDED, Part.EXCLUDED)}
            scalars["privacy/epsilon"] = round.outcome.epsilon / MICRO or None
            for node, metrics in record.reports.holdout.items():
                scalars |= {f"self-reported {name}/node {node}": value for name, value in metrics.items()}
            for tag, value in scalars.items():
                if value is not None:
                    self._writer.add_scalar(tag, value, round.number)
            self._written = round.number
        self._writer.flush()
