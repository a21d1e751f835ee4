"""How much a run will store."""

import logging
import shutil

import numpy as np

from fedledger.protocol.agreement import Agreement
from fedledger.protocol.layout import Weights
from fedledger.protocol.submission import submission_size
from fedledger.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

_HIDDEN_BYTES_A_VALUE = {"masking": 4, "homomorphic": 22}
# A node's entry and scores, and its share of the embedded chain.
_BYTES_A_TURN = 3_000


def expected_bytes(agreement: Agreement) -> int:
    layout, terms = agreement.layout, agreement.terms
    hiding, model = (
        terms.aggregation.hiding,
        sum(it.size * max(1, np.dtype(it.dtype).itemsize) for it in layout.tensors),
    )
    update = _HIDDEN_BYTES_A_VALUE[hiding] * layout.size if hiding else submission_size(layout)
    carried = 16 * layout.parameter_size if terms.aggregation.optimizer else 0
    return 2 * model + terms.rounds * (terms.round_size * (update + _BYTES_A_TURN) + model + 4 * layout.size + carried)


def announce(agreement: Agreement, frozen: Weights, folder: RunDirectory) -> None:
    """Frozen tensors are stored once, and again in the latest model."""
    needed = expected_bytes(agreement) + 2 * sum(array.nbytes for array in frozen.values())
    free = shutil.disk_usage(folder.path).free
    log.info("the run will store about %s; `fedledger prune` frees old updates", _size(needed))
    if needed > free and not folder.store_url:
        log.warning("only %s is free at %s", _size(free), folder.path)


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
