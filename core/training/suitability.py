"""Refuses a task that the agreed training, privacy or protections cannot serve."""

from functools import partial
from itertools import islice

import torch
from torch import nn

from fedledger.config.compatibility import Feature, require_compatible
from fedledger.config.schema import Training
from fedledger.errors import BadInput
from fedledger.privacy.local_protection import local_protection_for
from fedledger.protocol.layout import Weights
from fedledger.training.data_sanitisation import cleanser_of
from fedledger.training.data_sanitisation.cleanser import labelled
from fedledger.training.evaluation import error_rates
from fedledger.training.features import feature_buffers
from fedledger.training.losses import DefaultLoss
from fedledger.training.model_cache import on_model
from fedledger.training.state_dict import weights_of
from fedledger.training.task import Task


def require_trainable(task: Task, model: nn.Module) -> None:
    """Refuses a task or a model that the agreed training cannot serve."""
    terms = task.terms
    if task.has("train"):
        for key in ("schedule", "proximal", "mixed_precision"):
            if getattr(terms.training, key) != getattr(Training(), key):
                raise BadInput(f"training.{key}: it works inside our own loop; remove it, or train()")
        if terms.training.keep_optimizer:
            raise BadInput(
                "training.keep_optimizer: it works inside our own loop; remove it, and have train() keep the "
                "optimiser's state_dict() in node.state"
            )
    if terms.training.evaluate_only:
        task.require_holdout()
    buffers = feature_buffers(model)
    if buffers:
        require_compatible(terms, Feature.FEATURE_BUFFERS)
        if (buffers[0] == 0).all() and (buffers[1] == 1).all():
            require_compatible(terms, Feature.UNFILLED_FEATURE_BUFFERS)
    cleanser = cleanser_of(terms)
    if cleanser and cleanser.needs_validation and not task.has("validation_dataset"):
        raise BadInput("training.cleansing: this method learns from trusted examples; add validation_dataset()")
    if terms.kept_share < 1 and not task.has("validation_dataset"):
        raise BadInput("privacy.kept_share: the mask comes from public data; add validation_dataset() to the task")
    if terms.capabilities.trains_privately:
        from fedledger.privacy.dp_sgd import require_suitable

        require_suitable(task, model)
    for method, protection in zip(terms.training.protections, local_protection_for(terms).defences, strict=True):
        if protection.reads_data:
            require_compatible(terms, Feature.DATA_READING_PROTECTION, method.use)
        if task.has("train") and protection.changes_gradients:
            raise BadInput(f"training.protections: {method.use} works inside our own loop; remove it, or train()")
        protection.check(model)


def require_screenable(task: Task, model: nn.Module) -> None:
    """Refuses a model that the screens could not run on the validation set."""
    remedy = "or remove validation_dataset(), without which those screens abstain"
    if isinstance(model, torch.jit.ScriptModule):
        raise BadInput(f"task: screens cannot look inside a TorchScript model; return the plain module, {remedy}")

    def runs(size: int, model: nn.Module) -> None:
        for batch in islice(task.batches(task.shared_dataset("validation_dataset"), size), 1):
            with torch.no_grad():
                task.forward(model.eval(), batch)

    size, weights = task.terms.training.batch_size, weights_of(model, copy=False)
    with task.user_code("running the model on validation_dataset()"):
        on_model(task, weights, partial(runs, size))
        try:
            on_model(task, weights, partial(runs, size + 1))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise BadInput(
                f"task: the model takes a batch of {size} and not one of {size + 1} ({error}), and screens use other "
                f"sizes; take the size from the batch, {remedy}"
            ) from None


def require_fitting_loss(task: Task, weights: Weights, screened: bool) -> None:
    """Tries the default loss on a shared set, so that a task that needs its own is refused before round 1.

    `screened` says whether the defence measures models on the validation set.
    """
    shared = task.shared_set_name
    reported = task.has("test_dataset") and not task.has("evaluate")
    if not shared or task.has("loss") or (task.has("train") and not screened and not reported):
        return

    def first_batch(model: nn.Module) -> None:
        for batch in islice(task.batches(task.shared_dataset(shared), task.terms.training.batch_size), 1):
            outputs, targets = task.forward(model.eval(), batch)
            seen = DefaultLoss()
            seen(outputs, targets)
            task.loss(outputs, targets)
            if seen.kind is not task.default_loss.kind:
                raise BadInput(
                    "task: local privacy may not choose a loss by the targets' values; add "
                    f"`def loss(outputs, targets):` that returns torch.nn.functional.{seen.kind}(outputs, targets)"
                )

    with task.user_code(f"running the model on {shared}()"):
        on_model(task, weights, first_batch)


def require_fitting_data(task: Task, weights: Weights) -> None:
    """Of methods that work on the nodes' own data, as far as a shared set shows what that is like."""
    cleansing, review = task.terms.training.cleansing, task.terms.aggregation.review
    shared = task.shared_set_name
    if not shared or not (cleansing or review):
        return
    dataset = task.shared_dataset(shared)
    with task.user_code(f"reading {shared}()"):
        if cleansing:
            labelled(task, dataset)
        if review and on_model(task, weights, partial(error_rates, task, dataset)) is None:
            raise BadInput("aggregation.review: nodes vote on errors by class, and this task has no classes; remove it")
