"""Next-word prediction with an LSTM. Each of the speakers with most to say is a node."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, TensorDataset

WORDS, LENGTH = 2000, 20

spoken = defaultdict[str, list[str]](list)
for path in sorted(Path(__file__).with_name("data").glob("*.txt")):
    for speech in re.split(r"\n\s*\n", path.read_text("utf-8-sig").strip()):
        speaker, _, lines = speech.partition("\n")
        spoken[speaker.strip()] += re.findall(r"[\w']+|[.,?!]", lines.lower())
if not spoken:
    raise FileNotFoundError("put the plays in data/, as .txt files")
speakers = sorted(spoken.values(), key=len, reverse=True)
# Place 0 stands for any other word. A real consortium would take its vocabulary from public text.
common = Counter(word for words in speakers for word in words).most_common(WORDS - 1)
vocabulary = {word: place for place, (word, _) in enumerate(common, 1)}


def passages(words: list[str]) -> TensorDataset:
    """Cuts a speaker's words into passages, each with its next words as targets."""
    places = torch.tensor([vocabulary.get(word, 0) for word in words], dtype=torch.long)
    rows = places[: len(places) // (LENGTH + 1) * (LENGTH + 1)].view(-1, LENGTH + 1)
    return TensorDataset(rows[:, :-1], rows[:, 1:])


class Net(nn.Module):
    """An embedding, an LSTM and a linear head."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(WORDS, 64), nn.LSTM(64, 64, batch_first=True)
        self.head = nn.Linear(64, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        """Scores the next word at each position."""
        scores: Tensor = self.head(self.lstm(self.embed(words))[0])
        return scores


def model() -> nn.Module:
    """The model that the speakers train together."""
    return Net()


def dataset(node: Any) -> TensorDataset:
    """The first nine tenths of what this node's speaker says."""
    words = speakers[node.index]
    return passages(words[: 9 * len(words) // 10])


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy over all positions."""
    return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def test_dataset() -> ConcatDataset[Any]:
    """The last tenth of what each speaker says."""
    return ConcatDataset([passages(words[9 * len(words) // 10 :]) for words in speakers])
