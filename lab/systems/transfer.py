"""Federated transfer learning between two parties that hold different columns, and few of the same rows."""

from collections.abc import Callable

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.errors import BadInput
from fedledger.lab.systems.system import Comparison, System, Testbed
from fedledger.protocol.layout import Array
from fedledger.training.networks import descend
from fedledger.training.randomness import seed_everything

_EMBEDDING = 32
_RATE = 0.01


class FederatedTransfer(System):
    """A party with labels teaches one with other columns, through a shared embedding of their overlap (Liu 2018).

    The source has the first `source_columns` of every pooled row, and the labels. The target has the other columns of
    `overlap` rows. The loss is the paper's, with the source's own rows added. Its terms are computed in the clear.
    """

    source_columns: int | None = Field(default=None, ge=1, description="use a number of columns; half if left out")
    overlap: int = Field(default=200, ge=2, description="use the rows that both parties hold, such as 200")
    alignment: float = Field(default=1.0, ge=0, description="use the weight of the embeddings' distance, such as 1.0")
    penalty: float = Field(default=0.005, ge=0, description="use the L2 penalty, such as 0.005")
    steps: int = Field(default=200, ge=1, description="use a whole number of full-batch steps, such as 200")

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Compares the target's predictions with those of its own network, trained on the overlap and its labels."""
        rows, labels = testbed.pooled
        cut = self.source_columns or rows.shape[1] // 2
        if not 0 < cut < rows.shape[1] or self.overlap > len(rows):
            raise BadInput(
                f"systems: transfer has {len(rows)} rows of {rows.shape[1]} columns; lower overlap or source_columns"
            )
        random = testbed.federation.random("transfer")
        shared = random.permutation(len(rows))[: self.overlap]
        source, target, test = map(_tensor, (rows[:, :cut], rows[shared, cut:], testbed.test[0][:, cut:]))
        signs = _tensor(2 * np.eye(testbed.classes)[labels] - 1)
        seed_everything(random.randint(2**31))
        transferred = self._transferred(source, target, signs, torch.from_numpy(shared))(test)
        alone = self._alone(target, signs[shared])(test)
        return testbed.compare(transferred.detach().numpy(), "the overlap alone", alone.detach().numpy(), None)

    def _transferred(self, source: Tensor, target: Tensor, signs: Tensor, shared: Tensor) -> Callable[[Tensor], Tensor]:
        source_encoder, target_encoder = _encoder(source), _encoder(target)

        # With these, a rare class weighs as much as a common one, and the embeddings need not carry the intercept.
        intercept, standardised = 2 * signs.mean(0), (signs - signs.mean(0)) / signs.std(0).clamp(min=1e-6)

        def scores(embeddings: Tensor, source_embeddings: Tensor) -> Tensor:
            """Multiplies by the paper's Phi, a column for each class: the source's mean of label times embedding."""
            return intercept + embeddings @ (source_embeddings.T @ standardised / len(signs))

        def loss() -> Tensor:
            source_embeddings, target_embeddings = source_encoder(source), target_encoder(target)
            own = _second_order_loss(scores(source_embeddings, source_embeddings), signs)
            transferred = _second_order_loss(scores(target_embeddings, source_embeddings), signs[shared])
            # The source's embedding is the teacher, and does not move to meet the target's.
            distance: Tensor = (source_embeddings[shared].detach() - target_embeddings).square().sum(1).mean()
            return own + transferred + self.alignment * distance

        self._fit(nn.ModuleList([source_encoder, target_encoder]), loss)
        return lambda inputs: scores(target_encoder(inputs), source_encoder(source))

    def _alone(self, target: Tensor, signs: Tensor) -> Callable[[Tensor], Tensor]:
        model = nn.Sequential(_encoder(target), nn.Linear(_EMBEDDING, signs.shape[1]))
        self._fit(model, lambda: _second_order_loss(model(target), signs))
        return model

    def _fit(self, model: nn.Module, loss: Callable[[], Tensor]) -> None:
        optimizer = torch.optim.Adam(model.parameters(), _RATE, weight_decay=self.penalty)
        for _ in range(self.steps):
            descend(optimizer, loss())


def _encoder(inputs: Tensor) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs.shape[1], _EMBEDDING), nn.Tanh())


def _second_order_loss(scores: Tensor, signs: Tensor) -> Tensor:
    """The logistic loss's Taylor polynomial, less its constant. Two parties can compute it on additive shares."""
    return (scores.square() / 8 - signs * scores / 2).sum(1).mean()


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(array).float()
