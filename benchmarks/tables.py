"""Federations on tables, on UCI's Default of Credit Card Clients, beside XGBoost and scikit-learn.

    python benchmarks/tables.py CREDIT.csv [rows] [columns] [two-party] [linear] [scale] [plugin] [flower]

The file needs the columns ID and default. Every fifth row is for testing. Trees have depth 5 and 32 bins. A tree's
time is the mean over the rounds after the first, with the chain, and without the audit, which has its own process.

`plugin` times XGBoost's own federated plugin, which releases up to 3.0 have, and `flower` Flower's. For both, run
`pip install --no-deps --target DIR xgboost==3.0.5 psutil`, and set FEDLEDGER_XGBOOST_PEER to DIR.
Both run in a network namespace that has only loopback, since the plugin's server listens on every interface.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import peers
import psutil
import tomli_w
import xgboost

LABEL = "default"
BANK = ["LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE"]
TREES = 50
# Ray gets a network that has only loopback.
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
XGBOOST = {"objective": "binary:logistic", "max_depth": 5, "eta": 0.1, "max_bin": 32, "base_score": 0.5, "nthread": 1}


def federate(folder, sites, algorithm="boosted-trees", rounds=TREES, test=None, **table):
    """Runs a federation. Returns its folder, its last metrics, and the wall and CPU seconds at each round's end."""
    from fedledger.lab import run_federation

    folder = Path(tempfile.mkdtemp(dir=folder))
    listed = [{"name": f"site-{index}"} for index in range(len(sites))]
    for site, frames in zip(listed, sites, strict=True):
        for key, frame in frames.items():
            site[key] = f"{site['name']}-{key}.csv"
            frame.to_csv(folder / site[key], index=False)
    if test is not None:
        test.to_csv(folder / "test.csv", index=False)
        table["test"] = "test.csv"
    config = {"algorithm": algorithm, "rounds": rounds, "sites": listed, "table": {"label": LABEL, **table}}
    if algorithm == "boosted-trees":
        config["trees"] = {"bins": 32}
    (folder / "federation.toml").write_text(tomli_w.dumps(config))
    clocks = {-1: np.array([time.perf_counter(), time.process_time()])}

    def progress(phase, done, total):
        if phase == "Training":
            clocks.setdefault(done, np.array([time.perf_counter(), time.process_time()]))

    run = run_federation(folder / "federation.toml", folder / "run", progress=progress)
    assert run.verdict.verified
    return folder, run.rounds[-1]["metrics"], clocks


def timing(clocks):
    last = max(clocks)
    first_wall, first_cpu = clocks[1] - clocks[-1]
    words = f"{first_wall:.1f} s ({first_cpu:.1f} of CPU) to the end of round 1"
    if last == 1:
        return words
    wall, cpu = (clocks[last] - clocks[1]) / (last - 1)
    return f"{words}, then {wall:.3f} s ({cpu:.3f} of CPU) a round"


def row_sites(train, count):
    return [{"data": train.iloc[rows]} for rows in np.array_split(np.arange(len(train)), count)]


def column_sites(train, test):
    columns = [["ID", *BANK, LABEL], [name for name in train if name not in (*BANK, LABEL)]]
    return [{"data": train[own].sample(frac=1, random_state=len(own)), "test": test[own]} for own in columns]


def features(frame):
    return frame.drop(columns=["ID", LABEL])


def pooled_auc(train, test, columns=slice(None)):
    from sklearn.metrics import roc_auc_score

    booster = xgboost.train(XGBOOST, xgboost.DMatrix(features(train).loc[:, columns], train[LABEL]), TREES)
    return roc_auc_score(test[LABEL], booster.inplace_predict(features(test).loc[:, columns]))


def predicted(folder, *files):
    subprocess.run(["fedledger", "predict", "run", *files, "--out", "scores.csv"], cwd=folder, check=True)
    return pd.read_csv(folder / "scores.csv").probability_1


def rows(folder, train, test):
    three, metrics, clocks = federate(folder, row_sites(train, 3), test=test)
    print(f"By rows, 3 sites: AUC {metrics['auc']:.4f}; pooled XGBoost {pooled_auc(train, test):.4f}; {timing(clocks)}")
    five, _, clocks = federate(folder, row_sites(train.sort_values(["AGE", LABEL]), 5), test=test)
    same = (three / "run/model.json").read_bytes() == (five / "run/model.json").read_bytes()
    print(f"5 sites, sorted by age: the same bytes: {same}; {timing(clocks)}")
    theirs = xgboost.Booster(model_file=three / "run/model.json").inplace_predict(features(test))
    print(f"XGBoost's predictions from our file differ by {np.abs(theirs - predicted(three, 'test.csv')).max():.1e}")


def columns(folder, train, test):
    split, metrics, clocks = federate(folder, column_sites(train, test), split="columns", third_party=True)
    alone = pooled_auc(train, test, BANK)
    print(f"By columns, third party: AUC {metrics['auc']:.4f}; the label holder alone {alone:.4f}; {timing(clocks)}")
    whole = federate(folder, row_sites(train, 1), test=test)[0]
    same = predicted(split, "site-0-test.csv", "site-1-test.csv").equals(predicted(whole, "test.csv"))
    print(f"The same predictions as from the pooled table: {same}")


def two_party(folder, train, test):
    from fedledger.tables.columns import encrypted_product

    for bits in (2048, 3072):
        encrypted_product.KEY_BITS = bits
        clocks = federate(folder, column_sites(train, test), rounds=4, split="columns")[2]
        print(f"By columns, two parties, {bits}-bit key: {timing(clocks)}")


def linear(folder, train, test):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pooled = make_pipeline(StandardScaler(), LogisticRegression()).fit(features(train), train[LABEL])
    print(f"scikit-learn, pooled: AUC {roc_auc_score(test[LABEL], pooled.decision_function(features(test))):.4f}")
    _, metrics, clocks = federate(folder, row_sites(train, 3), "linear", 10, test)
    print(f"Logistic by rows: AUC {metrics['auc']:.4f}; {timing(clocks)}")
    for third_party in (True, False):
        sites = column_sites(train, test)
        _, metrics, clocks = federate(folder, sites, "linear", 1, split="columns", third_party=third_party)
        print(f"Logistic by columns, third party {third_party}: AUC {metrics['auc']:.4f}; {timing(clocks)}")


def scale(folder, train, test):
    """One site with drawn rows, in a new process, whose peak memory is that site's and the aggregator's."""
    for count in (100_000, 1_000_000):
        path = Path(folder) / f"{count}.csv"
        train.sample(count, replace=True, random_state=0).to_csv(path, index=False)
        subprocess.run([sys.executable, __file__, "--one-site", path], check=True)


def one_site(path):
    from fedledger.lab import run_federation

    config = {"algorithm": "boosted-trees", "rounds": 10, "table": {"label": LABEL}, "trees": {"bins": 32}}
    path.with_suffix(".toml").write_text(tomli_w.dumps(config | {"sites": [{"name": "site", "data": path.name}]}))
    started = time.process_time()
    run_federation(path.with_suffix(".toml"), path.with_suffix(".run"))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(
        f"{path.stem} rows, 10 trees: {time.process_time() - started:.1f} s of CPU, {int(peak.split()[1]) / 1e6:.2f} GB"
    )


def peer(folder, train, test):
    """XGBoost's server and three workers on loopback, with neither masks, signatures nor a chain."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {"PYTHONPATH": os.environ["FEDLEDGER_XGBOOST_PEER"]}

    def start(*arguments):
        command = [sys.executable, __file__, *map(str, arguments)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    server = start("--peer-server", port)
    try:
        server.stdout.readline()
        workers = []
        for rank, site in enumerate(row_sites(train, 3)):
            site["data"].to_csv(Path(folder) / f"peer-{rank}.csv", index=False)
            workers.append(start("--peer-worker", port, rank, Path(folder) / f"peer-{rank}.csv", server.pid))
        times = np.array([json.loads(worker.communicate()[0].splitlines()[-1]) for worker in workers])
    finally:
        server.kill()
    wall, cpu = times[:, 0].max(), times[:, 1].sum() + times[0, 2]
    print(f"XGBoost's federated plugin, 3 sites: {wall:.3f} s ({cpu:.3f} of CPU) a round")


def flower(folder, train, test):
    for rank, site in enumerate(row_sites(train, 3)):
        np.save(Path(folder) / f"{rank}.npy", np.column_stack([features(site["data"]), site["data"][LABEL]]))
    command = [peers.peer_python(), Path(__file__).with_name("tables_on_flower.py"), folder, json.dumps(XGBOOST)]
    environment = os.environ | peers.QUIET | {"PYTHONPATH": os.environ["FEDLEDGER_XGBOOST_PEER"]}
    printed = subprocess.run(
        [*ISOLATED, *command], env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    wall, cpu = json.loads(printed.splitlines()[-1])
    print(f"Flower's bagging, 3 sites: {wall:.3f} s ({cpu:.3f} of CPU) a round of three trees")


def peer_server(port):
    from xgboost.federated import FederatedTracker

    tracker = FederatedTracker(n_workers=3, port=int(port), secure=False, timeout=600)
    tracker.start()
    print("started", flush=True)
    time.sleep(600)


def peer_worker(port, rank, path, server):
    clocks = []

    class Clock(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            clocks.append([time.perf_counter(), time.process_time(), sum(psutil.Process(int(server)).cpu_times()[:2])])

    frame = pd.read_csv(path)
    settings = {"federated_server_address": f"127.0.0.1:{port}", "federated_world_size": 3, "federated_rank": int(rank)}
    with xgboost.collective.CommunicatorContext(dmlc_communicator="federated", **settings):
        xgboost.train(XGBOOST, xgboost.DMatrix(features(frame), frame[LABEL]), TREES, callbacks=[Clock()])
    print(json.dumps(((np.array(clocks[-1]) - clocks[0]) / (TREES - 1)).tolist()))


PARTS = {"rows": rows, "columns": columns, "two-party": two_party, "linear": linear, "scale": scale}
PEERS = {"plugin": peer, "flower": flower}
CHILDREN = {"--one-site": lambda path: one_site(Path(path)), "--peer-server": peer_server, "--peer-worker": peer_worker}


def main(source, *parts):
    whole = pd.read_csv(source)
    tested = np.arange(len(whole)) % 5 == 4
    for part in parts or PARTS:
        if part == "plugin" and not os.environ.get("FEDLEDGER_ISOLATED"):
            again = [*ISOLATED, sys.executable, __file__, source, part]
            subprocess.run(again, env=os.environ | {"FEDLEDGER_ISOLATED": "1"}, check=True)
            continue
        with tempfile.TemporaryDirectory() as folder:
            (PARTS | PEERS)[part](folder, whole[~tested], whole[tested])


if __name__ == "__main__":
    if sys.argv[1] in CHILDREN:
        CHILDREN[sys.argv[1]](*sys.argv[2:])
    else:
        main(*sys.argv[1:])
