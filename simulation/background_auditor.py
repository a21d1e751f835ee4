"""The auditor of `run`, in a process of its own. It replays each round while the aggregator finalises the next."""

from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.verdict import Verdict
from fedledger.auditor.verifier import Verifier
from fedledger.config.schema import Config
from fedledger.errors import Failure
from fedledger.reporting.progress import silent
from fedledger.simulation.backends.fork_server import ForkServer

_GO_ON, _FINISH = b"go on", b"finish"


class BackgroundAuditor:
    def __init__(self, fork_server: ForkServer, folder: Path, config: Path) -> None:
        self._child = fork_server.fork(__name__, str(folder), str(config))
        self._busy = False

    def advance(self) -> None:
        if self._busy and self._child.pipe.poll():
            self._busy = self._heard() is None
        if not self._busy:
            self._busy = True
            self._child.tell(_GO_ON)

    def verdict(self) -> Verdict | None:
        """None if it could not go on. The caller then audits for itself, and meets the cause."""
        if self._busy:
            self._heard()
        self._child.tell(_FINISH)
        return Verdict.decode(heard) if (heard := self._heard()) else None

    def stop(self) -> None:
        self._child.stop()

    def _heard(self) -> bytes | None:
        try:
            return self._child.pipe.recv_bytes()
        except (EOFError, OSError):
            return None


def main(pipe: Pipe, folder: str, config: str) -> None:
    with suppress(Failure, OSError):
        target = FederationLocator.named(folder)
        verifier = Verifier(target, Config.load(config))
        while pipe.recv_bytes() == _GO_ON:
            if verifier.outdated() or verifier.follow(silent).fault:
                return
            pipe.send_bytes(b"")
        if not verifier.outdated():
            pipe.send_bytes(verifier.whole(None, silent).encode())
