"""Local privacy: DP-SGD (Abadi 2016), with Opacus's per-example gradients and accounting, and our own stream.

Opacus's own secure mode needs a package that is tied to an old torch.
"""

import math
import secrets
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.accountants.analysis.rdp import compute_rdp
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from fedledger.accounting import Allowance, least
from fedledger.errors import BadInput
from fedledger.learning.optimising import Stepper
from fedledger.learning.randomness import gaussian, seed_everything
from fedledger.learning.task import Task
from fedledger.stream import Stream

DEFAULT_CLIP = 1.0
# Per-example gradients are made for this many values at a time, which stay in the processor's cache.
_VALUES_AT_ONCE = 3_000_000
_PROBED = 5


def require_suitable(task: Task, model: nn.Module) -> None:
    if task.has("train"):
        raise BadInput(
            "privacy.mode: local privacy cannot vouch for your own train(); remove it and keep forward(), loss() "
            'and optimizer(), or use mode = "central"'
        )
    if task.terms.training.mixed_precision:
        raise BadInput("training.mixed_precision: local privacy clips in full precision; remove it")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise BadInput(f"privacy.mode: max_norm lets {name} show which rows a node used, with no noise; remove it")
        check = ModuleValidator.VALIDATORS.get(type(module))
        if isinstance(module, nn.modules.batchnorm._BatchNorm) or (check and check(module)):
            raise BadInput(
                f"privacy.mode: local privacy cannot train {name or 'the model'}, a {type(module).__name__}; "
                "have model() return opacus.validators.ModuleValidator.fix(model), "
                "which swaps BatchNorm for GroupNorm"
            )


@lru_cache(maxsize=4096)
def noise_multiplier(allowance: Allowance, rate: float, steps: int) -> float:
    def enough(multiplier: float) -> bool:
        # Sampling never costs more than using every record, and the series below is slow to sum under much noise.
        if steps * allowance.order / (2 * multiplier**2) <= allowance.per_turn:
            return True
        cost = compute_rdp(q=rate, noise_multiplier=multiplier, steps=steps, orders=[allowance.order])
        return bool(cost[0] <= allowance.per_turn)

    return least(enough, 12)


def train_privately(
    task: Task, allowance: Allowance, model: nn.Module, dataset: Any, round: int, one_step: bool = False
) -> None:
    """Trains for one turn, with the noise that keeps it within the allowance."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise BadInput("task: local privacy samples records by index; return a Dataset with __len__ and __getitem__")
    assert task.terms.privacy
    training, clip = task.terms.training, task.terms.privacy.clip_norm or DEFAULT_CLIP
    batch_size = min(training.batch_size, len(dataset))
    rate, steps = batch_size / len(dataset), training.epochs * math.ceil(len(dataset) / batch_size)
    deviation, stream = clip * noise_multiplier(allowance, rate, steps), Stream()
    # Dropout masks go by place in the batch. Were they known, one record would shift the others' gradients.
    seed_everything(secrets.randbits(32))
    torch.manual_seed(secrets.randbits(63))
    optimizer, gradients = Stepper(task, model, round), _Gradients(task, model, dataset)
    with gradients.ready():
        for _ in range(1 if one_step else steps):
            sums = gradients.clipped_sums(torch.from_numpy(stream.uniform(len(dataset)) < rate).nonzero()[:, 0], clip)
            for parameter, total in zip(gradients.parameters, sums, strict=True):
                noised = total.cpu() + deviation * gaussian(stream, total.numel()).view(total.shape)
                parameter.grad = torch.empty_like(parameter).copy_(noised / batch_size)
            optimizer.step()
    gradients.forget()


def _convolution(layer: nn.Module, given: list[Tensor], slopes: Tensor) -> Any:
    """Opacus's own reads the input as if it were in the plain order, and is wrong for channels-last."""
    return GradSampleModule.GRAD_SAMPLERS[nn.Conv2d](layer, [given[0].contiguous()], slopes)


class _Hooked(GradSampleModule):  # type: ignore[misc]
    GRAD_SAMPLERS = GradSampleModule.GRAD_SAMPLERS | {nn.Conv2d: _convolution}


class _Gradients:
    """Each record's own gradient. Records share a pass only where that is seen to change nothing."""

    def __init__(self, task: Task, model: nn.Module, dataset: Any) -> None:
        self._task = task
        self._model = model
        self._dataset = dataset
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._at_once = 1
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @contextmanager
    def ready(self) -> Iterator[None]:
        at_once = min(128, _VALUES_AT_ONCE // sum(parameter.numel() for parameter in self.parameters))
        # A collate() may pad one record to another's length, which no probe is sure to meet.
        if self._task.has("collate") or at_once < 2 or len(self._dataset) < _PROBED:
            yield
            return
        self._hooked = _Hooked(self._model, loss_reduction="sum", strict=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            self._at_once = at_once if self._independent() else 1
            if self._at_once == 1:
                self._hooked.disable_hooks()
            yield

    def clipped_sums(self, rows: Tensor, clip: float) -> list[Tensor]:
        sums = [torch.zeros(it.shape, device=it.device) for it in self.parameters]
        for group in rows.split(self._at_once) if len(rows) else ():
            each = self._together(group) if self._at_once > 1 else self._alone(group)
            norms = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in each]).norm(dim=0)
            if not (finite := norms.isfinite()).all():
                each, norms = [part[finite] for part in each], norms[finite]
            # A little under the bound, so that rounding cannot pass it.
            factors = (clip * (1 - 1e-4) / norms).clamp(max=1)
            for total, part in zip(sums, each, strict=True):
                total.view(-1).addmv_(part.T, factors)
        return sums

    def forget(self) -> None:
        """No noise covers what a pass writes to a buffer, so neither the next record nor the update may see it."""
        for name, buffer in self._buffers.items():
            self._model.get_buffer(name).detach().copy_(buffer)

    def _independent(self) -> bool:
        """In training mode, where a model may mix a batch, but with the dropout layers off."""
        dropouts = [it for it in self._model.modules() if isinstance(it, nn.modules.dropout._DropoutNd) and it.training]
        for module in dropouts:
            module.eval()
        rows = torch.randperm(len(self._dataset))[:_PROBED]
        self._hooked.disable_hooks()
        alone = torch.cat([torch.cat(self._alone(row), 1) for row in rows.split(1)])
        self._hooked.enable_hooks()
        try:
            gaps = (torch.cat(self._together(rows), 1) - alone).norm(dim=1)
            return bool((gaps <= 1e-4 * alone.norm(dim=1)).all())
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, KeyError):
            return False
        finally:
            for module in dropouts:
                module.train()

    def _alone(self, row: Tensor) -> list[Tensor]:
        loss = self._task.loss(*self._forward(row))
        slopes = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return [slope.to_dense().float().reshape(1, -1) for slope in slopes]

    def _together(self, rows: Tensor) -> list[Tensor]:
        """Each record's loss is its own, since a batch's mean may weigh one by the others."""
        self._hooked.zero_grad(set_to_none=True)
        (outputs, targets), task = self._forward(rows), self._task
        if not task.has("loss") and outputs.ndim == 2:
            (task.loss(outputs, targets, reduction="sum")).backward()
        else:
            torch.stack(list(map(task.loss, outputs.split(1), targets.split(1)))).sum().backward()
        return [it.grad_sample.float().reshape(len(rows), it.numel()) for it in self.parameters]  # type: ignore[attr-defined]

    def _forward(self, rows: Tensor) -> tuple[Any, Any]:
        self.forget()
        return self._task.forward(self._model, next(self._task.batches_of(self._dataset, [rows])))
