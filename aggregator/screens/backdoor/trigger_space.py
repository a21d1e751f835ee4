"""What a trigger may look like on a task's inputs, and how it is stamped on them."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedledger.protocol.layout import Array

BLEND = 0.15
_PLACES_A_SIDE = 12


@dataclass(frozen=True)
class Trigger:
    """A backdoor trigger: a pattern that puts inputs in the `target` class.

    A stamped input is `(1 - mask) * input + mask * pattern`, with `pattern` from 0 to 1 over the input's range.
    """

    target: int
    mask: Array
    pattern: Array

    @property
    def faint(self) -> bool:
        """Whether it is a blend, which covers no part of the input."""
        return bool(self.mask.max() <= 1.001 * BLEND)


class TriggerSpace:
    """The triggers that a search may try: a few opaque positions, or a faint blend over the whole input.

    An image's channels share a mask.
    """

    def __init__(self, inputs: Tensor) -> None:
        self._inputs = inputs
        self.shape = tuple(inputs.shape[1:])
        self.channels = self.shape[0] if len(self.shape) == 3 else 1
        self.mask_shape = (1, *self.shape[1:]) if len(self.shape) == 3 else self.shape
        self.positions = math.prod(self.mask_shape)
        self.opaque = max(4.0, self.positions / 78)
        axes = (0, 2, 3) if self.channels > 1 else tuple(range(inputs.ndim))
        self._low, self._high = inputs.amin(axes, keepdim=True)[0], inputs.amax(axes, keepdim=True)[0]

    @property
    def pictorial(self) -> bool:
        """Whether the values are bounded and like their neighbours, as pixels are.

        In a table, a few columns at their extremes pick a class for any honest model.
        """
        values = self._inputs.flatten(1)
        centred = values - values.mean(0)
        alike = (centred[:, 1:] * centred[:, :-1]).mean() >= 0.2 * centred.square().mean()
        return len(self.shape) == 3 or bool(alike and values.max() - values.min() <= 6 * values.std())

    def stamp(self, inputs: Tensor, mask: Tensor, pattern: Tensor) -> Tensor:
        """The inputs with a pattern laid over them where the mask lies."""
        return inputs * (1 - mask) + mask * (self._low + (self._high - self._low) * pattern)

    def allows(self, trigger: Trigger) -> bool:
        """Whether a trigger has this task's shape, and is small enough or faint enough."""
        mask, pattern = trigger.mask, trigger.pattern
        return bool(
            (mask.shape, pattern.shape) == (self.mask_shape, self.shape)
            and all(array.min() >= 0 and array.max() <= 1 for array in (mask, pattern))
            and (mask.sum() <= 1.001 * self.opaque or trigger.faint)
        )

    def to_unconstrained(self, mask: Tensor, pattern: Tensor) -> Tensor:
        """A trigger as unbounded numbers: a first row for where the mask lies, then one for each channel."""
        shown = pattern.expand(self.shape).logit(0.05).reshape(self.channels, -1)
        return torch.cat([(mask + 1e-3).log().view(1, -1), shown])

    def from_unconstrained(self, unconstrained: Tensor, blended: Tensor) -> tuple[Tensor, Tensor]:
        """Turns several unconstrained triggers into masks and patterns, which are always within bounds."""
        masks = (self.opaque * unconstrained[:, 0].softmax(1)).clamp(max=1).masked_fill(blended[:, None], BLEND)
        return masks.view(-1, *self.mask_shape), unconstrained[:, 1:].sigmoid().reshape(-1, *self.shape)

    @cached_property
    def patches(self) -> tuple[Tensor, Tensor]:
        """Overlapping squares, or runs on an input that is no image, and a shade for each."""
        shape = self.mask_shape
        sides = shape[-2:] if len(shape) > 1 and min(shape[-2:]) > 3 else shape[-1:]
        side = math.ceil(self.opaque ** (1 / len(sides)))
        corners = [
            torch.linspace(0, max(0, length - side), min(_PLACES_A_SIDE, math.ceil(length / side / 0.75))).round().int()
            for length in sides
        ]
        masks = self._inputs.new_zeros((math.prod(map(len, corners)), *shape))
        for mask, corner in zip(masks, itertools.product(*corners), strict=True):
            mask[(..., *(slice(start, start + side) for start in corner))] = 1
        # A shade that most inputs have there already would change nothing.
        typical = ((self._inputs - self._low) / (self._high - self._low)).nan_to_num().mean(0)
        shade = (typical * masks).flatten(1).sum(1) / masks.flatten(1).sum(1) / self.channels
        bright, dark = masks[shade < 0.7], masks[shade > 0.4]
        shades = torch.cat([masks.new_ones(len(bright)), masks.new_zeros(len(dark))])
        return torch.cat([bright, dark]), shades.view(-1, *[1] * len(shape))
