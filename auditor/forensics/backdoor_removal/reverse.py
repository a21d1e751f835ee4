"""FederatedReverse: the sites invert a trigger for each class, and unlearn any that is too small."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from fedledger.aggregator.screens.backdoor.trigger_space import TriggerSpace
from fedledger.auditor.forensics.backdoor_removal.remover import BackdoorRemover, tuned
from fedledger.errors import BadInput
from fedledger.protocol.layout import Layout, Weights
from fedledger.training.networks import descend
from fedledger.training.randomness import seed_everything
from fedledger.training.validation import Validation

_BATCH = 16


class Reverse(BackdoorRemover):
    """FederatedReverse: finds classes that a small patch reaches, and trains the patch out (after Zhao 2021)."""

    steps: int = Field(default=100, ge=1, description="use a whole number of each site's steps, such as 100")
    sites: int = Field(default=5, ge=1, description="use how many sites invert triggers, such as 5")
    rounds: int = Field(default=5, ge=1, le=100, description="use the rounds of unlearning, up to 100")

    def mend(self, validation: Validation, layout: Layout, weights: Weights, sites: list[Any]) -> tuple[Weights, str]:
        """Inverts a trigger for each class, and trains out those that are unusually small."""
        if validation.unsupported_reason or (validation.classes or 0) < 3:
            raise BadInput("reverse needs examples that are a float tensor and one of three or more classes")
        trigger_space, model = TriggerSpace(validation.examples[0]), validation.load_weights(weights)
        held = [validation.task.to_device(validation.task.pairs(site)) for site in sites]
        largest = sorted(held, key=lambda examples: -len(examples[1]))[: self.sites]
        found = [self._inverted(validation, model, trigger_space, inputs.float()) for inputs, _ in largest]
        masks, patterns = (torch.stack(parts).median(0).values for parts in zip(*found, strict=True))
        # Where the sites' patches lie apart their median is small too, so sizes are taken before the merge.
        sizes = torch.stack([own.flatten(1).sum(1) for own, _ in found]).median(0).values
        gaps = sizes.median() - sizes
        flagged = (gaps > 2 * 1.4826 * gaps.abs().median()).nonzero()[:, 0].tolist()
        if not flagged:
            return weights, "found no class with an unusually small trigger, and changed nothing"

        def stamped(inputs: Tensor, labels: Tensor) -> TensorDataset:
            chosen = torch.tensor(flagged)[torch.randint(len(flagged), (len(inputs),))]
            shown = (torch.rand(len(inputs)) < 0.2).to(masks).view(-1, *[1] * (masks.ndim - 1))
            return TensorDataset(
                trigger_space.stamp(inputs, masks[chosen] * shown, patterns[chosen]).to(inputs), labels
            )

        for round in range(self.rounds):
            seed_everything(round)
            weights = tuned(validation, layout, weights, [stamped(*examples) for examples in held], round * len(sites))
        return weights, f"unlearned a trigger for class {', '.join(map(str, flagged))}"

    def _inverted(
        self, validation: Validation, model: nn.Module, trigger_space: TriggerSpace, inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A mask and a pattern for every class at once (Wang 2019)."""
        classes = torch.arange(validation.classes or 0, device=inputs.device)
        masks = inputs.new_full((len(classes), *trigger_space.mask_shape), -2.0).requires_grad_()
        patterns = inputs.new_zeros((len(classes), *trigger_space.shape)).requires_grad_()
        optimizer, random = torch.optim.Adam([masks, patterns], 0.3, (0.5, 0.9)), torch.Generator().manual_seed(0)
        for _ in range(self.steps):
            batch = inputs[torch.randint(len(inputs), (_BATCH,), generator=random)]
            shown = trigger_space.stamp(batch[None], masks.sigmoid()[:, None], patterns.sigmoid()[:, None])
            missed = cross_entropy(validation.logits(model, shown.flatten(0, 1)), classes.repeat_interleave(_BATCH))
            descend(optimizer, missed + 0.2 * masks.sigmoid().sum() / trigger_space.opaque / len(classes))
        return masks.detach().sigmoid(), patterns.detach().sigmoid()
