"""The suite's models, each small enough to train in a second or two."""

from populations import FEATURES, WORDS
from torch import Tensor, nn


def perceptron(outputs: int, inputs: int = FEATURES) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, outputs)
    )


def segmenter() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.ReLU(), nn.Conv2d(8, 1, 1)),
    )


def batch_norm_classifier() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(8 * 36, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def topic_classifier() -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(WORDS, 24), nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 4))


def word_predictor() -> nn.Module:
    return nn.Sequential(nn.Embedding(WORDS, 32), nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, WORDS))


class LowRank(nn.Module):
    """A frozen linear layer with a LoRA adapter (Hu 2021). The base is random, since nothing is downloaded."""

    def __init__(self, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.base(inputs) + 2 * self.up(self.down(inputs))
        return outputs


def adapted_classifier() -> nn.Module:
    return nn.Sequential(nn.Flatten(), LowRank(64, 64), nn.GELU(), LowRank(64, 10))


def adapted_word_predictor() -> nn.Module:
    embedding = nn.Embedding(WORDS, 32).requires_grad_(False)
    return nn.Sequential(embedding, LowRank(32, 64), nn.GELU(), LowRank(64, WORDS))
