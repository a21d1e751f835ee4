"""Honest turns that cells share.

A turn depends only on the project, the node, the round and the model. While a defence keeps every player out, the
attacked cell has its baseline's models, and would otherwise do all of its training again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedledger.protocol.model_file import encode_weights, read_weights
from fedledger.protocol.update import Update
from fedledger.storage.atomic import write_durably


@dataclass(frozen=True)
class SharedTurns:
    """`folder` is one project's. Only cells that others can be expected to follow `keep` their turns."""

    folder: Path
    keep: bool

    def take(self, node: int, round: int, model: str, train: Callable[[], Update]) -> Update:
        path = self.folder / f"{round}-{node}-{model}.safetensors"
        if path.is_file():
            return Update(**read_weights(path))
        update = train()
        if self.keep:
            write_durably(path, encode_weights(vars(update)))
        return update
