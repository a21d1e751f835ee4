"""Starts worker processes as forks of one that has imported torch, and has touched neither a GPU nor a thread.

That is safe on Linux only. On macOS a fork may not use the system's frameworks, MPS among them, so there each worker
is a new interpreter.

multiprocessing's forkserver would not do. Each of its children imports the caller's `__main__` again, so a script that
calls `run_federation` without a `__main__` guard would start the run once more in every worker. It is also one server
for the whole process, whose environment is fixed at its first use, while each run sets its own device and threads.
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

from fedledger.allocator import reuse_freed_memory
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


class ChildProcess:
    """A child of the fork server. It ends when `liveness` closes, and so also when this process dies."""

    def __init__(self, pipe: Pipe, liveness: socket.socket) -> None:
        self.pipe = pipe
        self._liveness = liveness

    def send(self, message: bytes) -> None:
        """Sends the child a message. A child that has died shows as such when its reply is read."""
        with suppress(ConnectionError):
            self.pipe.send_bytes(message)

    def stop(self) -> None:
        """Kills the child, which would never see `liveness` close if it were stuck outside Python."""
        with self._liveness, self.pipe:
            process_id = self._process_id()
            if process_id:
                with suppress(ProcessLookupError):
                    os.kill(process_id, signal.SIGKILL)

    def _process_id(self) -> int | None:
        """The id of a child that is running. It sends that as it starts, and then nothing until it ends."""
        if self._liveness.fileno() < 0:
            return None
        sent = b""
        try:
            sent = self._liveness.recv(8, socket.MSG_DONTWAIT)
            self._liveness.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return int.from_bytes(sent) or None
        return None


class ForkServer:
    """The process from which workers are forked. It starts at once, and so imports torch while the caller does."""

    def __init__(self, with_torch: bool = True) -> None:
        self._with_torch = with_torch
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
        """Starts a child, which calls that module's `main` with its end of a pipe, and the arguments."""
        if self._process.poll() is not None:
            self._requests.close()
            self._start()
        (pipe, their_pipe), (liveness, their_liveness) = socket.socketpair(), socket.socketpair()
        request = json.dumps([module, *arguments]).encode()
        with their_pipe, their_liveness:
            try:
                socket.send_fds(
                    self._requests, [len(request).to_bytes(4)], [their_pipe.fileno(), their_liveness.fileno()]
                )
                self._requests.sendall(request)
            except ConnectionError:
                raise Failure(
                    "the process that starts workers has ended; if memory is short, lower --workers"
                ) from None
        return ChildProcess(Pipe(pipe.detach()), liveness)

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        script = f"from {__name__} import serve; serve({theirs.fileno()}, {FORKS}, {self._with_torch})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | WORKER_ENVIRONMENT,
            )


def serve(handle: int, forks: bool, with_torch: bool) -> None:
    """Starts a child for each request on this socket, until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reuse_freed_memory()
    gc.disable()
    if forks:
        _preload(with_torch)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=handle)
    while True:
        length, handles, _, _ = socket.recv_fds(requests, 4, 2)
        if not length:
            return
        request = requests.recv(int.from_bytes(length), socket.MSG_WAITALL)
        if not forks:
            script = f"from {__name__} import run_child; run_child(*{[*handles, *json.loads(request)]!r})"
            subprocess.Popen([sys.executable, "-P", "-c", script], pass_fds=handles)
        elif not os.fork():
            requests.close()
            run_child(handles[0], handles[1], *json.loads(request))
        for passed in handles:
            os.close(passed)


def _preload(with_torch: bool) -> None:
    """Loads once what each child would load for itself."""
    importlib.import_module("fedledger.simulation.backends.worker_main")
    importlib.import_module("fedledger.simulation.background_auditor")
    if with_torch:
        importlib.import_module("fedledger.training.trainer")
        importlib.import_module("fedledger.kernels.quantise").load_kernel()


def run_child(pipe: int, liveness: int, module: str, *arguments: str) -> None:
    """Runs the module's `main` in a child, and then ends the process. Any error is printed, and gives status 1."""

    def end_with_parent() -> None:
        # A parent that dies before it has read the process id resets the connection.
        with suppress(ConnectionResetError):
            os.read(liveness, 1)
        os._exit(0)

    status = 0
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.write(liveness, os.getpid().to_bytes(8))
        threading.Thread(target=end_with_parent, daemon=True).start()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        importlib.import_module(module).main(Pipe(pipe), *arguments)
    except (EOFError, ConnectionError):
        # The parent has closed the pipe, as it does at the end of a run. Should it still listen, it logs the loss.
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        os._exit(status)
