"""Runs the nodes' local models on random and generated inputs, for DeepSight and PDGAN."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedledger.protocol.layout import Array, Weights
from fedledger.training.gan import Gan
from fedledger.training.randomness import seed_everything
from fedledger.training.validation import Validation

_AUDITED = 256
_GAN_STEPS = 200


def probability_ratios(
    validation: Validation, start: Weights, models: Iterable[Weights], count: int, seed: int
) -> Array:
    """For three sets of random inputs and each model, the logarithm of each class's mean ratio to `start`'s."""
    known = validation.examples[0]
    shares = torch.rand((3 * count, *known.shape[1:]), generator=torch.Generator().manual_seed(seed)).to(known)
    inputs = known.amin(0).lerp(known.amax(0), shares)
    before = _log_probabilities(validation, start, inputs)
    log_ratios = (_log_probabilities(validation, weights, inputs) - before for weights in models)
    logarithms = [ratios.view(3, count, -1).logsumexp(1) for ratios in log_ratios]
    return (torch.stack(logarithms, 1) - math.log(count)).clamp(-30, 30).numpy()


def audit_examples(validation: Validation, weights: Weights, seed: int) -> Weights:
    """Draws examples from a GAN that sees the unlabelled validation inputs, with the model as a second critic."""
    seed_everything(seed)
    inputs, model = validation.examples[0].cpu(), validation.load_weights(weights)
    predictions = _log_probabilities(validation, weights, inputs)
    gan = Gan(inputs, predictions.argmax(1), predictions.shape[1])
    gan.fit(_GAN_STEPS, lambda fakes: validation.logits(model, fakes).cpu())
    return {"inputs": gan.draw(torch.arange(_AUDITED) % predictions.shape[1]).detach().nan_to_num().numpy()}


def agreement(validation: Validation, models: Iterable[Weights], drawn: Weights) -> Array:
    """The share of the drawn inputs on which each model gives the class that most do."""
    if drawn["inputs"].shape != (_AUDITED, *validation.examples[0].shape[1:]):
        raise ValueError("the recorded examples are not of this task's shape")
    inputs = torch.tensor(drawn["inputs"])
    votes = torch.stack([_log_probabilities(validation, weights, inputs).argmax(1) for weights in models])
    return (votes == one_hot(votes).sum(0).argmax(1)).double().mean(1).numpy()


@torch.no_grad()
def _log_probabilities(validation: Validation, weights: Weights, inputs: Tensor) -> Tensor:
    """A model's log probabilities. One that fails prefers no class."""
    logits = validation.unless_model_fails(
        lambda: torch.cat([validation.logits(validation.load_weights(weights), batch) for batch in inputs.split(512)])
    )
    if logits is None:
        logits = torch.zeros(len(inputs), validation.classes or 1)
    return logits.cpu().double().nan_to_num(0, 0, 0).log_softmax(1).clamp(min=-30)
