"""A Ray cluster that someone else has started."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fedledger.errors import BadInput
from fedledger.simulation.backends.fork_server import WORKER_ENVIRONMENT

_RETRIES = 3
# Ray counts resources in ten-thousandths.
_SHARE_UNITS = 10_000
_ANY_CARD = ("", "cuda")


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster's address. Each task takes one core and `gpu_share` of a card.

    With a share of 0, on a cluster that has cards, they are shared out evenly among its cores, unless `--device`
    names the CPU or one card.
    """

    address: str
    gpu_share: float = 0

    @contextmanager
    def joined(self) -> Iterator[Any]:
        """Connects to the cluster, and gives the module `ray`."""
        try:
            import ray
        except ImportError:
            raise BadInput("--ray needs Ray; in fedledger's checkout, run pip install '.[ray]'") from None
        device = _named_device()
        if self.gpu_share and device not in _ANY_CARD:
            raise BadInput(f"--gpu-share has Ray choose each task's card, so --device {device} cannot go with it")
        environment = WORKER_ENVIRONMENT | {"FEDLEDGER_DEVICE": device}
        try:
            # Ray itself would go on trying for minutes.
            if self.address != "auto":
                parts = urlsplit(self.address if "://" in self.address else f"//{self.address}")
                socket.create_connection((parts.hostname, parts.port or 0), 10).close()
            ray.init(self.address, runtime_env={"env_vars": environment}, logging_level=logging.WARNING)
        except (OSError, ValueError) as error:
            raise BadInput(
                f"--ray: no cluster at {self.address} ({error}); give its head's HOST:PORT, or auto"
            ) from None
        try:
            if not 0 <= self.gpu_share <= 1 or (self.gpu_share and not ray.cluster_resources().get("GPU")):
                raise BadInput("--gpu-share: use a number up to 1, on a cluster that has a GPU")
            yield ray
        finally:
            ray.shutdown()

    def remote(self, ray: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a function a task of the cluster. Ray runs it again if it loses the process or the machine."""
        # Left to itself, Ray ends a process after each task that has used a GPU.
        options = {"num_cpus": 1, "num_gpus": self._share(ray), "max_retries": _RETRIES, "max_calls": 0}
        submit: Callable[..., Any] = ray.remote(**options)(function).remote
        return submit

    def _share(self, ray: Any) -> float:
        """Ray gives a card only to a task that asks for some of one. All others would use a machine's first."""
        if self.gpu_share or _named_device() not in _ANY_CARD:
            return self.gpu_share
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
        # A task's share must lie on one card, so the cores for each card are rounded up.
        cores_a_card = max((-(-machine.get("CPU", 1) // machine["GPU"]) for machine in machines), default=0)
        return int(_SHARE_UNITS / cores_a_card) / _SHARE_UNITS if cores_a_card else 0


def _named_device() -> str:
    return os.environ.get("FEDLEDGER_DEVICE", "").strip().lower()
