"""A Ray cluster that someone else has started."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fedledger.errors import BadInput
from fedledger.simulation.backends.fork_server import WORKER_ENVIRONMENT

_RETRIES = 3


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster's address. Each task takes one core and `gpu_share` of a card."""

    address: str
    gpu_share: float = 0

    @contextmanager
    def joined(self) -> Iterator[Any]:
        """Connects to the cluster, and gives the module `ray`."""
        try:
            import ray
        except ImportError:
            raise BadInput("--ray needs Ray; in fedledger's checkout, run pip install '.[ray]'") from None
        try:
            # Ray itself would go on trying for minutes.
            if self.address != "auto":
                parts = urlsplit(self.address if "://" in self.address else f"//{self.address}")
                socket.create_connection((parts.hostname, parts.port or 0), 10).close()
            ray.init(self.address, runtime_env={"env_vars": WORKER_ENVIRONMENT}, logging_level=logging.WARNING)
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
        submit: Callable[..., Any] = ray.remote(num_cpus=1, num_gpus=self.gpu_share, max_retries=_RETRIES)(
            function
        ).remote
        return submit
