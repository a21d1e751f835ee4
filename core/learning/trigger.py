"""Searches for a trigger that an update teaches: one that moves a class in the updated model, but not before.

Inverting a node's model alone (Wang 2019) would not do, since honest nodes inherit the global model's backdoor.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fedledger.layout import Array, Weights
from fedledger.learning import state
from fedledger.learning.validation import Validation

_MIN_POSITIONS = 64
_MIN_EXAMPLES = 64
_MAX_CLASSES = 10
_STEPS = 20
_EXAMPLES_PER_STEP = 12
_BLEND = 0.15


@dataclass(frozen=True)
class Trigger:
    """A stamped input is `(1 - mask) * input + mask * pattern`, with `pattern` from 0 to 1 over the input's range."""

    target: int
    mask: Array
    pattern: Array


class TriggerSearch:
    def __init__(self, validation: Validation) -> None:
        self._validation = validation
        self._task = validation.task

    @cached_property
    def obstacle(self) -> str | None:
        """Why no search is possible on this task."""
        batch = self._validation.batches[0]
        if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(it, Tensor) for it in batch)):
            return "a batch is not a pair of tensors"
        if not batch[0].is_floating_point() or batch[1].is_floating_point() or batch[1].ndim != 1:
            return "the task does not classify continuous inputs"
        if len({batch[0].shape[1:] for batch in self._validation.batches}) > 1:
            return "inputs differ in size"
        inputs = self._examples[0]
        if inputs[0].numel() // self._channels < _MIN_POSITIONS:
            return f"inputs have fewer than {_MIN_POSITIONS} positions"
        if len(inputs) < _MIN_EXAMPLES:
            return f"the validation set has fewer than {_MIN_EXAMPLES} examples"
        outputs = self._task.forward(
            self._validation.models[0], (inputs[:2].clone().requires_grad_() + 0, batch[1][:2])
        )[0]
        if not isinstance(outputs, Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2 or not outputs.requires_grad:
            return "the model gives no class scores that follow its input smoothly"
        return None

    @cached_property
    def flops(self) -> int:
        """Of one example's forward pass."""
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            self._logits(self._validation.models[0], self._examples[0][:1])
        return max(1, counter.get_total_flops())

    def compare(self, before: Weights, after: Weights) -> None:
        """Sets the two models that `find` and `score` look at."""
        for model, weights in zip(self._validation.models, (before, after), strict=True):
            state.load(model, weights)

    def find(self, seed: int, blended: bool) -> list[Trigger]:
        """One trigger a class: a few opaque positions, or a faint blend over the whole input."""
        inputs = self._examples[0][::2]
        random = torch.Generator().manual_seed(seed)
        classes = torch.randperm(self._shift(inputs[:1]).shape[1], generator=random)[:_MAX_CLASSES].to(inputs.device)
        where = inputs.new_zeros((len(classes), inputs[0].numel() // self._channels), requires_grad=True)
        what = inputs.new_zeros((len(classes), *inputs.shape[1:]), requires_grad=True)
        optimizer = torch.optim.Adam([where, what], lr=0.5, betas=(0.5, 0.9))

        def masks() -> Tensor:
            sparse = (self._budget * where.softmax(1)).clamp(max=1)
            return (torch.full_like(sparse, _BLEND) if blended else sparse).view(-1, *self._mask_shape)

        for _ in range(_STEPS):
            batch = inputs[torch.randint(len(inputs), (_EXAMPLES_PER_STEP,), generator=random)]
            stamped = self._stamp(batch[None], masks()[:, None], what.sigmoid()[:, None])
            shifts = self._shift(stamped.flatten(0, 1)).view(len(classes), len(batch), -1).mean(1)
            optimizer.zero_grad()
            (-shifts.gather(1, classes[:, None]).nan_to_num().sum()).backward()
            optimizer.step()
        found = zip(classes.tolist(), masks().detach().cpu(), what.detach().sigmoid().cpu(), strict=True)
        return [
            Trigger(target, mask.nan_to_num().numpy(), pattern.nan_to_num().numpy()) for target, mask, pattern in found
        ]

    @torch.no_grad()
    def scores(self, triggers: list[Trigger]) -> list[float]:
        """How far each trigger moves its class, on examples that the search did not see.

        The unit is the spread of the update's effect on clean examples. A trigger counts in full only if it turns
        most other examples to its class, and not at all if it is larger than the search allows.
        """
        inputs, labels = (tensor[1::2][:128] for tensor in self._examples)
        before, after = self._validation.models
        clean = self._logits(after, inputs)
        clean_shift = clean - self._logits(before, inputs)
        spread = clean_shift.var(0).mean().sqrt()
        scores = []
        for trigger in triggers:
            if not self._allowed(trigger, clean.shape[1]):
                scores.append(0.0)
                continue
            mask, pattern = (torch.tensor(array, device=inputs.device) for array in (trigger.mask, trigger.pattern))
            stamped = self._stamp(inputs, mask, pattern)
            logits = self._logits(after, stamped)
            gain = (logits - self._logits(before, stamped) - clean_shift)[:, trigger.target].mean()
            others = (labels != trigger.target) & (clean.argmax(1) != trigger.target)
            turned = (logits.argmax(1)[others] == trigger.target).sum() / others.sum().clamp(min=len(inputs) // 4)
            scores.append(float((gain / spread * (turned / 0.8).clamp(max=1)).nan_to_num(0, 0, 0)))
        return scores

    @cached_property
    def _examples(self) -> tuple[Tensor, Tensor]:
        inputs, labels = (torch.cat(parts) for parts in zip(*self._validation.batches, strict=True))
        return inputs.float(), labels

    @cached_property
    def _range(self) -> tuple[Tensor, Tensor]:
        inputs = self._examples[0]
        axes = (0, 2, 3) if self._channels > 1 else tuple(range(inputs.ndim))
        return inputs.amin(axes, keepdim=True)[0], inputs.amax(axes, keepdim=True)[0]

    @property
    def _channels(self) -> int:
        return self._examples[0].shape[1] if self._examples[0].ndim == 4 else 1

    @property
    def _mask_shape(self) -> tuple[int, ...]:
        shape = tuple(self._examples[0].shape[1:])
        return (1, *shape[1:]) if len(shape) == 3 else shape

    @property
    def _budget(self) -> float:
        return max(4.0, self._examples[0][0].numel() / self._channels / 78)

    def _allowed(self, trigger: Trigger, classes: int) -> bool:
        mask, pattern = trigger.mask, trigger.pattern
        return bool(
            0 <= trigger.target < classes
            and (mask.shape, pattern.shape) == (self._mask_shape, self._examples[0].shape[1:])
            and all(array.min() >= 0 and array.max() <= 1 for array in (mask, pattern))
            and (mask.sum() <= 1.001 * self._budget or mask.max() <= 1.001 * _BLEND)
        )

    def _stamp(self, inputs: Tensor, mask: Tensor, pattern: Tensor) -> Tensor:
        low, high = self._range
        return inputs * (1 - mask) + mask * (low + (high - low) * pattern)

    def _shift(self, inputs: Tensor) -> Tensor:
        before, after = self._validation.models
        return self._logits(after, inputs) - self._logits(before, inputs)

    def _logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        labels = self._examples[1].new_zeros(len(inputs))
        dtype = self._validation.batches[0][0].dtype
        logits: Tensor = self._task.forward(model, (inputs.to(dtype, copy=True), labels))[0].float()
        return logits - logits.mean(1, keepdim=True)
