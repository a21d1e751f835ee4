"""A cache of honest updates that the cells of a grid share.

An update depends only on the project, the node, the round and the model. While a defence keeps every attacker out, the
attacked cell has its baseline's models, and would otherwise do all of its training again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedledger.protocol.model_file import encode_weights, read_weights
from fedledger.protocol.update import Update
from fedledger.storage.atomic import write_durably


@dataclass(frozen=True)
class UpdateCache:
    """One project's cached updates, in `folder`. Only cells that others are likely to follow `keep` theirs."""

    folder: Path
    keep: bool

    def take(self, node: int, round: int, model: str, train: Callable[[], Update]) -> Update:
        """Returns a node's update from the model of this hash, and trains only if it is not cached."""
        path = self.folder / f"{round}-{node}-{model}.safetensors"
        if path.is_file():
            return Update(**read_weights(path))
        update = train()
        if self.keep:
            write_durably(path, encode_weights(vars(update)))
        return update
