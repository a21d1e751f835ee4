"""What a node checks before it stakes."""

import logging
from pathlib import Path

from fedledger.protocol.abstention import Abstention, Cause
from fedledger.site_audit.records import why_not_committable
from fedledger.training.local_layers import split_model
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

log = logging.getLogger(__name__)


def check_node(task: Task, index: int, data: Path | None) -> None:
    """Reads this node's data and trains the task's own starting model for one step. Raises what a turn would.

    The result is thrown away, so no privacy budget is spent.
    """
    layout, weights, frozen = split_model(task, task.model())
    trainer = Trainer(task, layout, frozen, trial=True)
    try:
        trainer.turn(index, data, 1, weights, None)
    except Abstention as abstention:
        # That depends on the round's model, and is no fault of the node.
        if abstention.cause is not Cause.ZERO_GRADIENT:
            raise
    uncommitted = task.terms.audits_sites and why_not_committable(task, trainer.dataset(index, data, 1)[1])
    if uncommitted:
        log.warning("node %d cannot commit to its records for site audits: %s", index, uncommitted)
