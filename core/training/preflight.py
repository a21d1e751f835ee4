"""What a node checks before it stakes."""

from pathlib import Path

from fedledger.protocol.abstention import Abstention, Cause
from fedledger.training.local_layers import split_model
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer


def check_node(task: Task, index: int, data: Path | None) -> None:
    """Reads this node's data and trains the task's own starting model for one step. Raises what a turn would.

    The result is thrown away, so no privacy budget is spent.
    """
    layout, weights, frozen = split_model(task, task.model())
    try:
        Trainer(task, layout, frozen, trial=True).turn(index, data, 1, weights, None)
    except Abstention as abstention:
        # That depends on the round's model, and is no fault of the node.
        if abstention.cause is not Cause.ZERO_GRADIENT:
            raise
