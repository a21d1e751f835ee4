"""From `provision` to a verified model, with each party in a network namespace of its own.

    python benchmarks/faults/kits.py [KILLS]

Each kit is moved to its party's own folder, and nothing is run but `provision` and `start`. With KILLS, that many
times a party is killed at a random moment and started again. It needs root and iproute2. The namespaces reach nothing
but each other.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from networks import HOSTS, inside, wire
from parties import NODES, until

CONFIG = f"""
task = "task.py"
rounds = 4
sites = [{", ".join(f'{{ name = "{name}" }}' for name in NODES)}]

[deployment]
owner = "{HOSTS["owner"]}"
aggregator = "{HOSTS["aggregator"]}"
"""
# The last site starts first, and the owner last.
PARTIES = (*reversed(NODES), "auditor", "aggregator", "owner")


def main(folder, stack, kills):
    wire(stack)
    shutil.copy(Path(__file__).with_name("task.py"), folder)
    (folder / "federation.toml").write_text(CONFIG)
    subprocess.run(inside("owner", "fedledger provision federation.toml --out kits"), cwd=folder, check=True)
    for name in PARTIES:
        subprocess.run(inside(name, "ip link set lo up"), check=True)
        (folder / name).mkdir()
        shutil.move(folder / "kits" / name, folder / name)

    def as_party(name, command, **options):
        environment = os.environ | {"XDG_STATE_HOME": str(folder / name / "state")}
        process = subprocess.Popen(inside(name, f"exec {command}"), cwd=folder / name, env=environment, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def start(name):
        with (folder / name / "log").open("a") as log:
            return as_party(name, f"fedledger start {name}", stdout=log, stderr=log)

    started = time.monotonic()
    running = {name: start(name) for name in PARTIES}
    chance = random.Random(0)
    for _ in range(kills):
        time.sleep(chance.uniform(1, 10))
        name = chance.choice(PARTIES)
        running[name].kill()
        running[name].wait()
        last = (folder / name / "log").read_text().splitlines()[-1:]
        print(f"killed {name} after: {''.join(last)[:100]}", flush=True)
        running[name] = start(name)

    def finished():
        for name, process in running.items():
            assert not process.poll(), (folder / name / "log").read_text()
        return all(running[name].poll() == 0 for name in (*NODES, "auditor"))

    until(finished)
    seconds = time.monotonic() - started

    for name in ("auditor", NODES[0]):
        print((folder / name / "log").read_text())
    assert as_party("owner", "fedledger status owner").wait() == 0
    verdict = json.load(as_party("auditor", "fedledger audit verify auditor --json", stdout=subprocess.PIPE).stdout)
    models = {(folder / name / name / "model.safetensors").read_bytes() for name in (*NODES, "auditor")}
    print(f"verified: {verdict['verified']}; distinct models: {len(models)}; {kills} kills; {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as cleanup:
        main(Path(temporary), cleanup, int(sys.argv[1]) if sys.argv[1:] else 0)
