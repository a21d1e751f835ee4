"""The peers' own environment, and what the benchmarks beside them share.

The first run installs it. Set FEDLEDGER_PEERS to another environment's python to use that one.
"""

import os
import statistics
import subprocess
import time
import venv
from pathlib import Path

HOME = Path(__file__).resolve().parent / ".peers"


def peer_python():
    if named := os.environ.get("FEDLEDGER_PEERS"):
        return named
    python = HOME / "bin" / "python"
    if not (HOME / "ready").exists():
        venv.create(HOME, with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "flwr", "byzfl", "absl-py", "attrs", "dm-tree"], check=True
        )
        # Its own pins take pip many minutes to resolve.
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "dp-accounting"], check=True)
        (HOME / "ready").touch()
    return python


def as_peer(script, *arguments):
    """Runs a benchmark's own file in the peers' environment, and gives what it printed."""
    command = [peer_python(), script, "--as-peer", *map(str, arguments)]
    quiet = os.environ | {"FLWR_TELEMETRY_ENABLED": "0"}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=quiet).stdout


def timed(work, repeats):
    """The result of a first, untimed call, and the seconds of each further one."""
    result, seconds = work(), []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return result, seconds


def spread(seconds):
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"
