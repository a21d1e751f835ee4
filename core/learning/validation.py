"""The validation set that the aggregator and auditors hold, and models to try on it."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from fedledger.document import NO_HASH, to_hex
from fedledger.errors import BadInput
from fedledger.layout import Array, Layout, Weights, parameters_of
from fedledger.learning import state
from fedledger.learning.evaluation import measure
from fedledger.learning.optimising import default_loop
from fedledger.learning.randomness import seed_everything
from fedledger.learning.task import Task
from fedledger.learning.threads import one_thread, threads_for
from fedledger.learning.workbench import Workbench, on_model

# Screens use this many examples at most, so that a large set costs them no more than a small one.
_EXAMPLES = 512
_BATCH = 128
_ROWS = 512
# What torch raises on weights or inputs that a model was not made for. One node's update must not stop a round so.
MODEL_ERRORS = (RuntimeError, ValueError, IndexError)


@dataclass(frozen=True)
class Fit:
    """Matrices of one shape, with labels one-hot. `errors` is the way that the loss wants each output to move."""

    outputs: Array
    targets: Array
    errors: Array
    classes: bool


def validation_hash(task: Task) -> str:
    if (dataset := task.shared_dataset("validation_dataset")) is None:
        return NO_HASH
    digest = hashlib.sha256()
    with task.blamed("reading validation_dataset()"):
        for batch in task.batches(dataset, _BATCH):
            for part in _parts(batch):
                digest.update(part)
    return to_hex(digest.digest())


class Validation:
    def __init__(self, task: Task, weights: Weights) -> None:
        """`weights` is any whole model of this task; it supplies the frozen tensors."""
        self.task = task
        self._weights = weights
        self.dataset = dataset = task.shared_dataset("validation_dataset")
        self._bench = Workbench(task)
        seed_everything(0)
        with task.blamed("reading validation_dataset()"):
            self.batches = [
                batch for _, batch in zip(range(_EXAMPLES // _BATCH), task.batches(dataset, _BATCH, True), strict=False)
            ]
        if not self.batches:
            raise BadInput("task: validation_dataset() is empty; give it examples, or remove the function")

    def threads(self) -> AbstractContextManager[None]:
        return threads_for(self._weights)

    @cached_property
    def models(self) -> tuple[nn.Module, nn.Module]:
        """Two models to load weights into."""

        def ready(model: nn.Module) -> nn.Module:
            self.forward(model.eval().requires_grad_(False), copy.deepcopy(self.batches[0]))
            return model

        with self.task.blamed("running the model on validation_dataset()"):
            return on_model(self.task, self._weights, ready), on_model(self.task, self._weights, ready)

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """From one seed, so that a model that draws random numbers even in eval mode scores the same for an auditor."""
        torch.default_generator.manual_seed(0)
        if self.task.device.type != "cpu":
            torch.get_device_module(self.task.device).manual_seed(0)
        return self.task.forward(model, batch)

    @cached_property
    def classes(self) -> int | None:
        """How many there are, if the outputs are class scores."""
        with self.task.blamed("running the model on validation_dataset()"):
            fit = on_model(self.task, self._weights, lambda model: self._fit(model.eval()))
        return fit.outputs.shape[1] if fit and fit.classes else None

    @cached_property
    def obstacle(self) -> str | None:
        """Why its examples cannot be taken as float inputs of one size, with one class each."""
        batch = self.batches[0]
        if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(it, Tensor) for it in batch)):
            return "a batch is not a pair of tensors"
        if not batch[0].is_floating_point() or batch[1].is_floating_point() or batch[1].ndim != 1:
            return "the task does not classify continuous inputs"
        return "inputs differ in size" if len({inputs.shape[1:] for inputs, _ in self.batches}) > 1 else None

    @cached_property
    def examples(self) -> tuple[Tensor, Tensor]:
        inputs, labels = (torch.cat(parts) for parts in zip(*self.batches, strict=True))
        return inputs.float(), labels

    def holding(self, weights: Weights) -> nn.Module:
        """The first of the two models."""
        state.load(self.models[0], weights)
        return self.models[0]

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        batch = inputs.to(self.batches[0][0], copy=True), self.batches[0][1].new_zeros(len(inputs))
        return self.batch_logits(model, batch)

    def batch_logits(self, model: nn.Module, batch: Any, work: str = "this") -> Tensor:
        """Each example's are centred. `work` names what needs them, should the task give none."""
        logits: Tensor = self.forward(model, batch)[0].float()
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise BadInput(f"{work} needs a task whose outputs are one score for each class")
        return logits - logits.mean(1, keepdim=True)

    @torch.no_grad()
    def measures(self, weights: Weights) -> dict[str, float]:
        """Loss and any accuracy. There are none if the model fails."""
        try:
            return measure(self.task, self.holding(weights), copy.deepcopy(self.batches), self.forward)
        except MODEL_ERRORS:
            return {}

    def rehearse(self, layout: Layout, weights: Weights, dataset: Any, round: int, seed: int) -> Array:
        """The change to the parameters that the default local loop makes on some data."""

        def train(model: nn.Module) -> Array:
            seed_everything(seed)
            default_loop(self.task, model.train(), dataset, round)
            return state.change(layout, weights, state.weights_of(model, copy=False))[: layout.parameter_size]

        with self.task.blamed("training on clean examples"), one_thread():
            return np.nan_to_num(self._bench.run(self._weights | weights, train), posinf=0, neginf=0).clip(-1e9, 1e9)

    def sample(self, count: int, seed: int) -> Subset[Any]:
        return Subset(self.dataset, np.random.RandomState(seed).permutation(len(self.dataset))[:count].tolist())

    def fit(self, weights: Weights) -> Fit | None:
        """On the first batch. None unless the outputs are finite class scores, or values shaped like the targets."""
        try:
            return self._fit(self.holding(weights))
        except MODEL_ERRORS:
            return None

    def energy(self, layout: Layout, weights: Weights, batches: list[Any] | None = None) -> Array:
        """Each parameter's squared gradient, summed over some batches, or over its own."""
        model = self.holding(weights)
        named = {it.name: model.get_parameter(it.name) for it in layout.tensors if it.role == "parameter"}
        traced, total = {name: it.requires_grad_() for name, it in named.items()}, np.zeros(layout.parameter_size)
        with self.task.blamed("running the model on validation_dataset()"):
            for batch in batches or self.batches:
                loss = self.task.loss(*self.forward(model, copy.deepcopy(batch)))
                slopes = torch.autograd.grad(loss, list(traced.values()), materialize_grads=True)
                arrays = {name: state.master(slope.to_dense()) for name, slope in zip(traced, slopes, strict=True)}
                total += np.square(parameters_of(layout, arrays), dtype=np.float64)
        model.requires_grad_(False)
        return np.nan_to_num(total, posinf=0)

    def _fit(self, model: nn.Module) -> Fit | None:
        with torch.no_grad():
            outputs, targets = self.forward(model, copy.deepcopy(self.batches[0]))
        if not all(isinstance(part, torch.Tensor) and part.ndim for part in (outputs, targets)):
            return None
        width = outputs.shape[-1] if outputs.ndim > 1 else 1
        classes = outputs.shape[:-1] == targets.shape and width > 1 and not targets.is_floating_point()
        if not outputs.isfinite().all() or (not classes and outputs.numel() != targets.numel()):
            return None
        traced = outputs.detach().requires_grad_()
        slopes = torch.autograd.grad(self.task.loss(traced, targets), traced)[0]
        scores, errors = (part.detach().reshape(-1, width).cpu().double() for part in (outputs, -slopes))
        targets = targets.cpu().reshape(len(scores), -1)
        if classes:
            labelled = (targets[:, 0] >= 0).nonzero()[:_ROWS, 0]
            scores, errors = scores[labelled], errors[labelled]
            targets = nn.functional.one_hot(targets[labelled, 0].long(), width)
        return Fit(scores.numpy(), targets.double().numpy(), errors.numpy(), classes)


def _parts(batch: Any) -> Iterator[bytes]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        array = state.master(batch) if isinstance(batch, torch.Tensor) else batch
        yield f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif isinstance(batch, Mapping):
        yield from _parts([(str(key), batch[key]) for key in sorted(batch, key=str)])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _parts(item)
    elif hasattr(batch, "__dict__"):
        yield from _parts(vars(batch))
    else:
        yield repr(batch).encode()
