"""SIGKILLs at random moments: of a deployment's four kinds of process, and of `run` and its workers.

    python benchmarks/faults/kills.py [KILLS]

Then `run` on a disk that fills up, which needs root to mount one.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from parties import NODES, Parties, until

from fedledger.auditor import verify
from fedledger.protocol.round_record import UpdateStatus

choose = random.Random(0)


def project(folder, nodes, rounds):
    shutil.copy(Path(__file__).with_name("task.py"), folder)
    Path(folder, "federation.toml").write_text(f'task = "task.py"\nnodes = {nodes}\nrounds = {rounds}\n')


def deployment(folder, kills):
    project(folder, len(NODES), 3 * kills)
    with Parties(folder) as parties:
        for name in ("aggregator", "auditor", *NODES):
            parties.start(name)
        killed = Counter()
        kinds = ["chain", "aggregator", "auditor", "node"] * (kills // 4)
        for kind in choose.sample(kinds, len(kinds)):
            # One kill in four does not wait for the last victim to recover.
            done = len(parties.ledger.line) if choose.random() < 0.75 else -1
            until(lambda done=done: len(parties.ledger.line) > done or parties.ledger.finished)
            time.sleep(choose.uniform(0, 0.6))
            if parties.ledger.finished:
                break
            name = choose.choice(NODES) if kind == "node" else kind
            assert parties.running[name].poll() is None, parties.log(name)
            parties.kill(name)
            parties.start(name)
            killed[kind] += 1
        assert [parties.running[name].wait(600) for name in (*NODES, "auditor")] == [0] * 4
        ledger = parties.ledger
        for node, name in enumerate(NODES):
            for receipt in Path(folder, f"{name}.node").rglob("*.receipt"):
                round = ledger.rounds[int(receipt.stem) - 1]
                assert receipt.read_bytes()[:32] == round.commitments[node] and node not in round.nodes(
                    UpdateStatus.MISSING
                )
        assert {(it.status, it.place, len(it.penalties)) for it in ledger.nodes} == {("active", "staked", 0)}
        assert parties.verified() and ledger.bonded and len(ledger.rounds) == len(ledger.line)
        print(f"deployment: {dict(killed)}; {len(ledger.line)} rounds verify, with every receipt honoured", flush=True)


def start_run(folder, out):
    command = ["fedledger", "run", f"{folder}/federation.toml", "--out", str(out), "--workers", "1"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def same_bits(folder, out):
    assert verify(out).verified
    return Path(out, "model.safetensors").read_bytes() == Path(folder, "calm/model.safetensors").read_bytes()


def one_machine(folder, kills):
    project(folder, 5, 4 * kills)
    assert start_run(folder, f"{folder}/calm").wait() == 0
    journal, killed, run = Path(folder, "run/chain/journal.jsonl"), Counter(), start_run(folder, f"{folder}/run")

    def blocks():
        return journal.read_bytes().count(b"\n") if journal.exists() else 0

    kinds = ["run", "worker"] * (kills // 2)
    for kind in choose.sample(kinds, len(kinds)):
        until(lambda known=blocks(): blocks() > known + 1 or run.poll() is not None)  # noqa: B008, B023
        time.sleep(choose.uniform(0, 0.15))
        if run.poll() is not None:
            break
        (run if kind == "run" else run.children()[0].children()[0]).kill()
        killed[kind] += 1
        if kind == "run":
            run.wait()
            run = start_run(folder, f"{folder}/run")
    assert run.wait() == 0, run.stderr.read()
    print(f"run: {dict(killed)}; the bits of an undisturbed run: {same_bits(folder, f'{folder}/run')}", flush=True)


def full_disk(folder):
    disk = Path(folder, "disk")
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk], check=True)
    try:
        run = start_run(folder, disk / "run")
        print("full disk:", run.communicate()[1].splitlines()[-1], run.wait())
        subprocess.run(["mount", "-o", "remount,size=500m", disk], check=True)
        assert start_run(folder, disk / "run").wait() == 0
        print(f"with room again, the bits of an undisturbed run: {same_bits(folder, disk / 'run')}")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def main(kills=100):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        deployment(first, int(kills) * 4 // 5)
        one_machine(second, int(kills) // 5)
        full_disk(second)


if __name__ == "__main__":
    main(*sys.argv[1:])
