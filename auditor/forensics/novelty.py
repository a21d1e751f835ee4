"""Flags inputs that may carry a trigger, from the features under a model's last layer."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.config.methods import Section
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array, Weights
from fedledger.training.validation import Validation

_DIMENSIONS = 32
_FEWEST = 4


class Novelty(Section):
    """Flags inputs whose features are new for their class, or that a new classifier puts in another (after Fu 2020)."""

    false_alarms: float = Field(default=0.02, ge=0, lt=1, description="use the share of clean inputs that seem new")

    def inspect(self, validation: Validation, weights: Weights, inputs: Tensor) -> tuple[Array, Array, Array]:
        """The model's class for each input, the new classifier's, and whether its features are new."""
        from sklearn.decomposition import PCA
        from sklearn.linear_model import LogisticRegression
        from sklearn.neighbors import LocalOutlierFactor

        model = validation.load_weights(weights)
        if validation.unsupported_reason or not validation.classes:
            raise BadInput("inspect needs a task whose examples are a float tensor and a class")
        known, labels = validation.examples[0], validation.examples[1].cpu().numpy()
        if inputs.shape[1:] != known.shape[1:] or not len(inputs):
            raise BadInput(f"the inputs have the shape {list(inputs.shape)}; give some of {list(known.shape[1:])} each")
        fitted = np.arange(len(labels)) % 3 > 0
        if (np.bincount(labels[fitted]) >= _FEWEST).sum() < 2:
            raise BadInput("inspect needs about ten examples of each class in validation_dataset()")
        clean, _ = _features(validation, model, known)
        features, predicted = _features(validation, model, inputs)
        reduction = PCA(min(_DIMENSIONS, *clean[fitted].shape), svd_solver="full").fit(clean[fitted])
        spread = clean.std() or 1
        clean, features = reduction.transform(clean) / spread, reduction.transform(features) / spread
        factors = np.ones((2, max(len(clean), len(features))))
        for label in np.flatnonzero(np.bincount(labels[fitted]) >= _FEWEST):
            own = clean[fitted & (labels == label)]
            factor = LocalOutlierFactor(min(10, len(own) - 1), novelty=True).fit(own)
            for found, points, classes in zip(factors, (clean, features), (labels, predicted), strict=True):
                found[: len(points)] = np.where(classes == label, -factor.score_samples(points), found[: len(points)])
        limit = np.quantile(factors[0, : len(clean)][~fitted], 1 - self.false_alarms)
        second = LogisticRegression(max_iter=1000).fit(clean, labels).predict(features)
        return predicted, second, factors[1, : len(features)] > limit


@torch.no_grad()
def _features(validation: Validation, model: nn.Module, inputs: Tensor) -> tuple[Array, Array]:
    """What the last linear layer is given, and the model's classes."""
    heads = [module for module in model.modules() if isinstance(module, nn.Linear)]
    seen: list[Tensor] = []
    if not heads:
        raise BadInput("inspect needs a model that ends in a linear layer")
    with heads[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(1).cpu())):
        predicted = torch.cat([validation.logits(model, batch).argmax(1) for batch in inputs.split(256)])
    return torch.cat(seen).double().nan_to_num(0, 0, 0).numpy(), predicted.cpu().numpy()
