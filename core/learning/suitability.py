"""Refuses a task that the agreed training, privacy or protections cannot serve."""

from torch import nn

from fedledger.accounting import Allowance
from fedledger.config import Training
from fedledger.errors import BadInput
from fedledger.learning.features import feature_buffers
from fedledger.learning.protections import protections_of
from fedledger.learning.task import Task


def require_trainable(task: Task, model: nn.Module) -> None:
    for key in ("schedule", "proximal", "mixed_precision") if task.has("train") else ():
        if getattr(task.terms.training, key) != getattr(Training(), key):
            raise BadInput(f"training.{key}: it works inside our own loop; remove it, or train()")
    telling = {"holdout()": task.has("holdout"), "feature_mean and feature_variance": feature_buffers(model)}
    for name in (name for name, used in telling.items() if used and task.terms.guarded):
        raise BadInput(f"task: under privacy or hiding, {name} would give a node's data away; remove that")
    local = Allowance.for_terms(task.terms)
    if local:
        from fedledger.learning.private_loop import require_suitable

        require_suitable(task, model)
    for method, protection in zip(task.terms.training.protections, protections_of(task.terms), strict=True):
        if local and protection.reads_data:
            raise BadInput(f"training.protections: {method.use} would void local privacy's guarantee; remove it")
        if task.has("train") and protection.changes_gradients:
            raise BadInput(f"training.protections: {method.use} works inside our own loop; remove it, or train()")
        protection.check(model)
