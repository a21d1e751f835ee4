"""The robust rules beside Flower's and ByzFL's, on the same updates in one run.

python benchmarks/rules.py [--nodes 50] [--size 1200000]
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers import as_peer, spread, timed

RULES = ("median", "trimmed-mean", "multi-krum")


def updates(nodes, size):
    """Honest updates around one direction, each of its own size, and a fifth of the nodes flipped and scaled."""
    random = np.random.default_rng(0)
    rows = random.standard_normal((nodes, size), np.float32) + random.standard_normal(size, np.float32)
    rows *= random.uniform(0.5e-3, 2e-3, (nodes, 1)).astype(np.float32)
    rows[: nodes // 5] *= -10
    return rows


def peers(rows, hostile):
    import byzfl
    import torch
    from flwr.server.strategy import aggregate

    results = [([row], 1) for row in rows]
    yield "Flower", "median", lambda: aggregate.aggregate_median(results)[0]
    yield "Flower", "trimmed-mean", lambda: aggregate.aggregate_trimmed_avg(results, hostile / len(rows))[0]
    yield "Flower", "multi-krum", lambda: aggregate.aggregate_krum(results, hostile, len(rows) - hostile)[0]
    methods = dict(zip(RULES, (byzfl.Median(), byzfl.TrMean(hostile), byzfl.MultiKrum(hostile)), strict=True))
    for kind, matrix in (("numpy", rows), ("torch", torch.from_numpy(rows))):
        for rule, method in methods.items():
            yield f"ByzFL, {kind}", rule, lambda method=method, matrix=matrix: method(matrix)


def time_peers(arguments):
    found = []
    for place, (peer, rule, work) in enumerate(peers(updates(arguments.nodes, arguments.size), arguments.nodes // 5)):
        result, seconds = timed(work, 3)
        np.save(arguments.as_peer / f"{place}.npy", np.asarray(result))
        found.append((peer, rule, seconds))
    (arguments.as_peer / "times.json").write_text(json.dumps(found))


def time_ours(arguments):
    from fedledger.aggregator.rules import RULES as OURS
    from fedledger.exact.aggregate import combine
    from fedledger.layout import Layout, Tensor
    from fedledger.update import Update, Updates

    layout = Layout(tensors=(Tensor(name="weights", shape=(arguments.size,), dtype="float32", role="parameter"),))
    rows = updates(arguments.nodes, arguments.size)
    stack = Updates.stack(layout, {node: Update.quantise(layout, row) for node, row in enumerate(rows)})
    for name in RULES:
        rule = OURS[name]() if name == "median" else OURS[name](hostile=arguments.nodes // 5)

        def work(rule=rule):
            return combine(stack, rule.recipe(stack, [1] * len(stack)))

        aggregate = work()
        yield name, aggregate.floats(), timed(work, 9)[1]


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        as_peer(__file__, folder, *sys.argv[1:])
        theirs = json.loads(Path(folder, "times.json").read_text())
        print("| Rule | Peer | Its seconds | Ours | Ratio | Relative L2 difference |\n|---|---|---|---|---|---|")
        for name, result, seconds in time_ours(arguments):
            for place, (peer, rule, peer_seconds) in enumerate(theirs):
                if rule == name:
                    expected = np.load(Path(folder, f"{place}.npy"))
                    difference = np.linalg.norm(result - expected) / np.linalg.norm(expected)
                    ratio = statistics.median(peer_seconds) / statistics.median(seconds)
                    print(f"|{name}|{peer}|{spread(peer_seconds)}|{spread(seconds)}|{ratio:.1f}|{difference:.1e}|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50)
    parser.add_argument("--size", type=int, default=1_200_000)
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    (time_peers if parsed.as_peer else main)(parsed)
