"""Whole rounds through `fedledger run`, with its chain and auditor, beside Flower, pfl and a bare loop with neither.

    python benchmarks/whole_rounds.py [--quick] [large] [device] [silo]

`--quick` runs a few rounds of each. Each side's code is in `rounds/`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from peers import peer_python, spread, timed
from rounds import workloads
from rounds.timing import FEDLEDGER, print_table, time_fedledger, time_script, time_verify

# Ray gets a network with nothing but loopback.
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PEERS = {
    "Flower": ("on_flower.py", "contiguous_format"),
    "pfl": ("on_pfl.py", "contiguous_format"),
    "Flower, channels-last": ("on_flower.py", "channels_last"),
    "pfl, channels-last": ("on_pfl.py", "channels_last"),
}
# Our rounds, the others' rounds, and the peers.
QUICK = {
    "large": (8, 3, ["Flower", "pfl"]),
    "device": (10, 5, ["Flower", "pfl", "pfl, channels-last"]),
    "silo": (20, 3, ["Flower", "pfl", "pfl, channels-last"]),
}


def compare(name, quick):
    """Times every side on one workload."""
    workload = workloads.WORKLOADS[name]
    our_rounds, their_rounds, peers = QUICK[name] if quick else (workload.rounds, workload.compared_at, PEERS)
    timings = {}
    for side, aggregation in {"fedledger, plain mean": {"rule": "mean"}, "fedledger, default defence": {}}.items():
        with tempfile.TemporaryDirectory() as folder:
            timings[side] = time_fedledger(name, aggregation, our_rounds, Path(folder, name))
            if not quick or (name == "large" and aggregation):
                print(f"`{name}`, {side}, {our_rounds} rounds. ", end="")
                time_verify(Path(folder, name, "run"))
    for side in peers:
        script, order = PEERS[side]
        timings[side] = time_script([*ISOLATED, peer_python()], script, name, order, their_rounds)
    timings["A bare loop, channels-last"] = time_script(
        [sys.executable], "bare.py", name, "channels_last", their_rounds
    )
    print_table(name, timings)


def main():
    """Compares the workloads that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(QUICK))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    peer_python()
    seconds = timed(lambda: subprocess.run([*FEDLEDGER, "--help"], check=True, capture_output=True), 5)[1]
    print(f"`fedledger --help`: {spread(seconds)} s\n")
    for name in arguments.names:
        compare(name, arguments.quick)


if __name__ == "__main__":
    main()
