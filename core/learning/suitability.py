"""Refuses a task that the agreed training, privacy or protections cannot serve."""

from functools import partial

from torch import nn

from fedledger.accounting import Allowance
from fedledger.config import Training
from fedledger.errors import BadInput
from fedledger.layout import Weights
from fedledger.learning.cleansing import cleanser_of
from fedledger.learning.cleansing.cleanser import labelled
from fedledger.learning.evaluation import error_rates
from fedledger.learning.features import feature_buffers
from fedledger.learning.protections import protections_of
from fedledger.learning.task import Task
from fedledger.learning.workbench import on_model


def require_trainable(task: Task, model: nn.Module) -> None:
    for key in ("schedule", "proximal", "mixed_precision") if task.has("train") else ():
        if getattr(task.terms.training, key) != getattr(Training(), key):
            raise BadInput(f"training.{key}: it works inside our own loop; remove it, or train()")
    telling = {"holdout()": task.has("holdout"), "feature_mean and feature_variance": feature_buffers(model)}
    for name in (name for name, used in telling.items() if used and task.terms.guarded):
        raise BadInput(f"task: under privacy or hiding, {name} would give a node's data away; remove that")
    if (cleanser := cleanser_of(task.terms)) and cleanser.needs_validation and not task.has("validation_dataset"):
        raise BadInput("training.cleansing: this method learns from trusted examples; add validation_dataset()")
    if task.terms.kept_share < 1 and not task.has("validation_dataset"):
        raise BadInput("privacy.kept_share: the mask comes from public data; add validation_dataset() to the task")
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


def require_fitting_data(task: Task, weights: Weights) -> None:
    """Of methods that work on the nodes' own data, as far as a shared set shows what that is like."""
    cleansing, review = task.terms.training.cleansing, task.terms.aggregation.review
    shared = [name for name in ("validation_dataset", "test_dataset") if task.has(name)]
    if not shared or not (cleansing or review):
        return
    dataset = task.shared_dataset(shared[0])
    with task.blamed(f"reading {shared[0]}()"):
        if cleansing:
            labelled(task, dataset)
        if review and on_model(task, weights, partial(error_rates, task, dataset)) is None:
            raise BadInput("aggregation.review: nodes vote on errors by class, and this task has no classes; remove it")
