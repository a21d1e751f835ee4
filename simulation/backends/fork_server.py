"""Starts worker processes as forks of one that has imported torch, and has touched neither a GPU nor a thread.

That is safe on Linux only. On macOS a fork may not use the system's frameworks, MPS among them, so there each worker
is a new interpreter.
"""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from typing import Self

from fedledger.errors import BadInput, Failure

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    # glibc would give each step's activations back to the system, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
FORKS = sys.platform == "linux"
_PRELOADED = ("fedledger.simulation.backends.worker_main", "fedledger.simulation.background_auditor")


class ChildProcess:
    """It ends once its lifeline is closed, and so also when this process dies."""

    def __init__(self, pipe: Pipe, lifeline: socket.socket) -> None:
        self.pipe = pipe
        self._lifeline = lifeline

    def tell(self, message: bytes) -> None:
        # A child that has died shows as such when its reply is read.
        with suppress(ConnectionError):
            self.pipe.send_bytes(message)

    def stop(self) -> None:
        """One that is stuck outside Python would never see the lifeline close."""
        with self._lifeline, self.pipe, suppress(OSError):
            # Its process id, and then nothing until it ends.
            said = self._lifeline.recv(8, socket.MSG_DONTWAIT)
            with suppress(BlockingIOError):
                said = self._lifeline.recv(1, socket.MSG_DONTWAIT)
            if said:
                os.kill(int.from_bytes(said), signal.SIGKILL)


class ForkServer:
    """It starts at once, so that it imports torch while the caller does."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise BadInput("`run` starts its workers in a way that Windows lacks; use WSL, Linux or macOS")
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()

    def fork(self, module: str, *arguments: str) -> ChildProcess:
        """The child calls that module's `main` with its end of a pipe, and the arguments."""
        if self._process.poll() is not None:
            self._requests.close()
            self._start()
        (pipe, their_pipe), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        request = json.dumps([module, *arguments]).encode()
        with their_pipe, their_lifeline:
            try:
                socket.send_fds(
                    self._requests, [len(request).to_bytes(4)], [their_pipe.fileno(), their_lifeline.fileno()]
                )
                self._requests.sendall(request)
            except ConnectionError:
                raise Failure(
                    "the process that starts workers has ended; if memory is short, lower --workers"
                ) from None
        return ChildProcess(Pipe(pipe.detach()), lifeline)

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {FORKS})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | WORKER_ENVIRONMENT,
            )


def serve(handle: int, forks: bool) -> None:
    """Starts a child for each request on this socket, until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()
    for module in _PRELOADED if forks else ():
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=handle)
    while (received := socket.recv_fds(requests, 4, 2))[0]:
        request, handles = requests.recv(int.from_bytes(received[0]), socket.MSG_WAITALL), received[1]
        if not forks:
            script = f"from {__name__} import live; live(*{[*handles, *json.loads(request)]!r})"
            subprocess.Popen([sys.executable, "-P", "-c", script], pass_fds=handles)
        elif not os.fork():
            requests.close()
            live(handles[0], handles[1], *json.loads(request))
        for each in handles:
            os.close(each)


def live(pipe: int, lifeline: int, module: str, *arguments: str) -> None:
    """A child's whole life: it runs the module's `main`, and never returns."""

    def end_with_parent() -> None:
        with suppress(OSError):
            os.read(lifeline, 1)
        os._exit(0)

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.write(lifeline, os.getpid().to_bytes(8))
        threading.Thread(target=end_with_parent, daemon=True).start()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        importlib.import_module(module).main(Pipe(pipe), *arguments)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
