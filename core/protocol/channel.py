"""Request and response between the aggregator and a round's parties, in named steps.

Secure aggregation runs its stages this way, and so does any algorithm that needs several exchanges a round.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from fedledger.protocol.model_file import pack, unpack

if TYPE_CHECKING:
    from fedledger.storage.write_ahead_log import WriteAheadLog

# Stands for the auditor who holds the homomorphic key, where a node's index would.
DECRYPTOR_ID = -1
# A party's response to a request that it will not serve.
REFUSAL = b"refused"


class Channel(Protocol):
    """Carries requests to parties and their responses back: over HTTP in a deployment, in-process under `run`."""

    def ask(self, round: int, step: str, requests: dict[int, bytes], /) -> dict[int, bytes]:
        """Sends each party its request, and returns the responses that came in time."""


class Responder(Protocol):
    """A party's end of the channel, for one round."""

    @property
    def ready(self) -> bool:
        """Whether the steps before its submission are over."""

    def respond(self, step: str, request: bytes, /) -> bytes:
        """Returns the response, or `REFUSAL`. Neither argument can be trusted, and a request may come twice."""


@dataclass(frozen=True)
class RecordedChannel:
    """One round's channel. Responses are written down, so a restarted aggregator goes on with the same parties."""

    channel: Channel
    write_ahead_log: "WriteAheadLog"
    round: int

    def exchange(self, step: str, requests: dict[int, bytes]) -> dict[int, bytes]:
        """Runs a step once, and returns the responses, less refusals. Its name must be fit for a file."""

        def ask() -> bytes:
            responses = self.channel.ask(self.round, step, requests)
            return pack({str(party): response for party, response in responses.items() if response != REFUSAL})

        return {int(party): response for party, response in unpack(self.once(step, ask)).items()}

    def once(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Returns what `make` gave the first time that this name was asked for in the round."""
        return self.write_ahead_log.once(self.round, name, make)
