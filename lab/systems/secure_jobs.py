"""Secure multi-party computation on MPyC: each node is a process that is given only its own values."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import median_low

import numpy as np
from pydantic import Field

from fedledger.errors import BadInput, Failure
from fedledger.lab.systems.system import Comparison, System, Testbed

_PARTY = Path(__file__).with_name("secure_party.py")
# An honest majority needs three parties, and MPyC's set-up grows exponentially with their number.
_PARTIES = range(3, 11)
# Values are fixed-point numbers: integers of this many bits, in these units.
_BITS = 48
_UNIT = 2**-16
_TIMEOUT_SECONDS = 600


def run_job(job: str, inputs: list[list[int]]) -> int:
    """Runs a job of `secure_party.py` among one process for each list of integers, and returns what all learn."""
    if find_spec("mpyc") is None:
        raise BadInput("systems: secure jobs need MPyC; run pip install '.[mpc]' in the checkout")
    if len(inputs) not in _PARTIES:
        raise BadInput(
            f"nodes: a secure job takes {_PARTIES[0]} to {_PARTIES[-1]} parties, and there are {len(inputs)}"
        )
    with ThreadPoolExecutor(len(inputs)) as pool, ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in inputs]
        addresses = [f"-P127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
        waiting = []
        for index, (listener, values) in enumerate(zip(listeners, inputs, strict=True)):
            party = subprocess.Popen(
                [sys.executable, "-P", _PARTY, *addresses, f"-I{index}", "--no-log"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                text=True,
            )
            # If one party fails, the others would wait for it for ever.
            stack.callback(party.wait)
            stack.callback(party.kill)
            order = {"job": job, "values": values, "bits": _BITS, "listener": listener.fileno()}
            waiting.append(pool.submit(_answer, party, json.dumps(order)))
        (result,) = {answer.result() for answer in as_completed(waiting)}
    return result


def _answer(party: "subprocess.Popen[str]", order: str) -> int:
    try:
        output, errors = party.communicate(order, _TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Failure(f"systems: a secure job did not end in {_TIMEOUT_SECONDS} s") from None
    if party.returncode:
        raise Failure(f"systems: a party of a secure job failed: {errors.strip()[-300:]}")
    return int(output)


class SecureJob(System):
    """A job on one column of the nodes' inputs, among semi-honest parties of which under half collude."""

    column: int = Field(default=0, ge=0, description="use a place in the flattened input, from 0")

    def values(self, testbed: Testbed) -> list[list[int]]:
        """Returns each node's column as fixed-point integers."""
        width = testbed.pooled[0].shape[1]
        if self.column >= width:
            raise BadInput(f"systems: column is past the input's {width} values; lower it")
        limit = 2 ** (_BITS - 2) * _UNIT
        if np.abs(testbed.pooled[0][:, self.column]).max() >= limit:
            raise BadInput(f"systems: a secure job takes values under {limit:.0f} in size; scale the column down")
        return [np.rint(rows[:, self.column] / _UNIT).astype(np.int64).tolist() for rows, _ in testbed.tables]


class SecureMedian(SecureJob):
    """The lower median of a column over all nodes' rows, by bisection on secret-shared counts (Aggarwal 2004)."""

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Compares the job's result with the median of the pooled values."""
        values = self.values(testbed)
        plain = median_low(value for own in values for value in own)
        return [Comparison("median", run_job("median", values) * _UNIT, "in the clear", plain * _UNIT)]


class SecureComparison(SecureJob):
    """Which node has the highest mean of a column, with no mean revealed: the millionaires' problem (Yao 1982)."""

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Compares the job's result with the first highest of the plain means."""
        means = [sum(own) // len(own) for own in self.values(testbed)]
        highest = run_job("highest", [[mean] for mean in means])
        return [Comparison("highest node", highest, "in the clear", means.index(max(means)))]
