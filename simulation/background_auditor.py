"""The auditor of `run`, in a process of its own. It replays each round while the aggregator finalises the next."""

import logging
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.verdict import Verdict
from fedledger.auditor.verifier import Verifier
from fedledger.config.schema import Config
from fedledger.errors import Failure
from fedledger.protocol.document import Document
from fedledger.reporting.progress import silent
from fedledger.simulation.backends.fork_server import ForkServer

log = logging.getLogger(__name__)

_GO_ON, _FINISH = b"go on", b"finish"


class _AuditorReply(Document):
    """The answer to one request: the final verdict, why the auditor has stopped, or neither once it has caught up."""

    verdict: Verdict | None = None
    stopped: str | None = None


class BackgroundAuditor:
    """Replays a run's rounds while it trains. If it stops, the cause is logged and the caller audits at the end."""

    def __init__(self, fork_server: ForkServer, folder: Path, config: Path) -> None:
        self._child = fork_server.fork(__name__, str(folder), str(config))
        self._busy = False
        self._stopped = False

    def advance(self) -> None:
        """Asks it to replay the rounds that are new, unless it is still at work. Never waits."""
        if self._busy and self._child.pipe.poll():
            self._receive()
        if not self._busy:
            self._send(_GO_ON)

    def verdict(self) -> Verdict | None:
        """Waits for the verdict on the whole run. There is none if the auditor has stopped."""
        if self._busy:
            self._receive()
        self._send(_FINISH)
        return None if self._stopped else self._receive().verdict

    def stop(self) -> None:
        """Ends its process."""
        self._child.stop()

    def _send(self, request: bytes) -> None:
        if not self._stopped:
            self._busy = True
            self._child.send(request)

    def _receive(self) -> _AuditorReply:
        try:
            reply = _AuditorReply.decode(self._child.pipe.recv_bytes())
        except (EOFError, OSError):
            reply = _AuditorReply(stopped="its process ended")
        self._busy = False
        if reply.stopped:
            self._stopped = True
            log.warning("the background auditor has stopped, so the audit follows the last round: %s", reply.stopped)
        return reply


def main(pipe: Pipe, folder: str, config: str) -> None:
    """Answers the requests on the pipe, until it has given a verdict or the cause that it cannot."""
    try:
        last = _follow(pipe, Verifier(FederationLocator.named(folder), Config.load(config)))
    except (Failure, OSError) as error:
        last = _AuditorReply(stopped=str(error) or type(error).__name__)
    pipe.send_bytes(last.encode())


def _follow(pipe: Pipe, verifier: Verifier) -> _AuditorReply:
    while True:
        request = pipe.recv_bytes()
        if verifier.outdated():
            return _AuditorReply(stopped="rounds that it had replayed no longer stand")
        if request == _FINISH:
            return _AuditorReply(verdict=verifier.whole(None, silent))
        if verifier.follow(silent).fault:
            return _AuditorReply(stopped="a check has failed")
        pipe.send_bytes(_AuditorReply().encode())
