"""The parts of a site's state: the task's own `node.state`, and what each method keeps."""

from dataclasses import dataclass, field
from typing import Any, Self

from fedledger.protocol.layout import Weights
from fedledger.training.state_codec import decode_state, encode_state


@dataclass
class LoopState:
    """What one model's training loop keeps between turns."""

    own: dict[Any, Any] = field(default_factory=dict)
    """The task's `node.state`."""
    optimizer: dict[str, Any] = field(default_factory=dict)
    """The optimiser's state, under `training.keep_optimizer`."""

    @classmethod
    def of(cls, stored: tuple[bytes, bytes]) -> Self:
        """Decodes what `stored` gave."""
        return cls(*map(decode_state, stored))

    def stored(self) -> tuple[bytes, bytes]:
        """Encodes each part under the name by which the task's author knows it, should it hold what cannot be."""
        return encode_state(self.own, "node.state"), encode_state(self.optimizer, "the state of optimizer()")


@dataclass
class CarriedState:
    """Everything that a site carries from one turn to its next."""

    loop: LoopState = field(default_factory=LoopState)
    local_layers: Weights = field(default_factory=dict)
    scaffold: dict[str, Any] = field(default_factory=dict)
    personal: Weights = field(default_factory=dict)
    """Ditto's personal model, which has a loop of its own."""
    personal_loop: LoopState = field(default_factory=LoopState)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Decodes a stored state into objects that share nothing with any other copy."""
        if not data:
            return cls()
        parts = decode_state(data)
        return cls(**(parts | {name: LoopState.of(parts[name]) for name in ("loop", "personal_loop")}))

    def encode(self) -> bytes:
        """Encodes the state. A site that keeps nothing has no bytes, and so writes no file."""
        if not any((self.local_layers, self.scaffold, self.personal, self.loop.own, self.loop.optimizer)):
            return b""
        loops = {"loop": self.loop.stored(), "personal_loop": self.personal_loop.stored()}
        # A site audit compares these bytes, and weights that were read from a file come in no fixed order.
        by_name = {part: dict(sorted(getattr(self, part).items())) for part in ("local_layers", "scaffold", "personal")}
        return encode_state(by_name | loops, "the site's state")

    def personal_model(self, shared: Weights) -> Weights:
        """Returns the site's own model: Ditto's, or else the shared one with the site's local layers."""
        return shared | self.local_layers | self.personal
