"""A deployment of kits is amended twice while it trains, and every party is killed during the amendments.

    python benchmarks/faults/amendments.py [CHALLENGE_SECONDS]

First the learning rate changes. Then a bug in task.py is mended and a fourth site joins, and one site declines that and
withdraws. The owner stops the run, and the auditor verifies the one trail from the versions that it has kept.
The site's reward waits for CHALLENGE_SECONDS, 180 if left out. Give more on a busy machine, since an auditor votes to
overturn a round whose files stay away for half of that time.

Each party has a network namespace, so it needs root and iproute2. The namespaces reach nothing but each other.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from networks import HOSTS, inside, wire
from parties import until

HOSTS["d"] = f"192.0.2.{len(HOSTS) + 1}"
OFFICIALS = ("auditor", "aggregator")
CHALLENGE_SECONDS = int(sys.argv[1]) if sys.argv[1:] else 180
CONFIG = """
task = "task.py"
rounds = 200
sites = [{sites}]
training = {{ learning_rate = {rate} }}
money = {{ challenge_seconds = {challenge_seconds} }}

[deployment]
owner = "{owner}"
aggregator = "{aggregator}"
"""
# The pause leaves the processor to the commands.
DATASET = """

def dataset(node):
    import time

    time.sleep(10 if node.round > 1 else 0)
    inputs, labels = examples(128).tensors
    return TensorDataset({inputs}, labels)
"""
BUGGY, MENDED = "inputs / 255", "inputs"


class KitDeployment:
    """Each party's folder, its kit in it, and its process."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.running, self.kills = folder, stack, {}, 0
        self.project = folder / "owner/project"
        self.project.mkdir(parents=True)
        (folder / "owner/owner").symlink_to("kits/owner")

    def write_project(self, sites, rate, inputs):
        listed = ", ".join(f'{{ name = "{name}" }}' for name in sites)
        settings = {"owner": HOSTS["owner"], "aggregator": HOSTS["aggregator"], "challenge_seconds": CHALLENGE_SECONDS}
        (self.project / "federation.toml").write_text(CONFIG.format(sites=listed, rate=rate, **settings))
        (self.project / "task.py").write_text(
            Path(__file__).with_name("task.py").read_text() + DATASET.format(inputs=inputs)
        )

    def provision(self, names):
        self.call("owner", "provision project/federation.toml --out kits")
        for name in names:
            subprocess.run(inside(name, "ip link set lo up"), check=True)
            if name != "owner":
                (self.folder / name).mkdir()
                shutil.move(self.folder / "owner/kits" / name, self.folder / name)
            self.start(name)

    def spawn(self, name, command, **options):
        environment = os.environ | {"XDG_STATE_HOME": str(self.folder / name / "state")}
        arguments = inside(name, f"exec fedledger {command}")
        process = self._stack.enter_context(
            subprocess.Popen(arguments, cwd=self.folder / name, env=environment, **options)
        )
        self._stack.callback(process.kill)
        return process

    def call(self, name, command):
        process = self.spawn(name, command, stdout=subprocess.PIPE, text=True)
        output = process.stdout.read()
        assert process.wait() == 0, f"{name}: {command}: {output}"
        return output

    def start(self, name):
        with (self.folder / name / "log").open("a") as log:
            self.running[name] = self.spawn(name, f"start {name}", stdout=log, stderr=log)

    def kill_and_restart(self, name):
        self.running[name].kill()
        self.running[name].wait()
        self.kills += 1
        self.start(name)

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def await_log(self, name, pattern, times=1):
        def logged():
            for party, process in self.running.items():
                assert not process.poll(), self.log(party)
            return len(re.findall(pattern, self.log(name))) >= times

        until(logged, 900)

    def propose(self):
        """Proposes the owner's project, and sends each party its copy. Returns the amendment's hash."""
        told = self.call("owner", "amend owner project/federation.toml")
        print(told, flush=True)
        shutil.rmtree(self.folder / "owner/copies", ignore_errors=True)
        copies = self.call("owner", "provision project/federation.toml --project-only --out copies")
        for_sites, for_officials = (Path(line.rpartition(": ")[2]) for line in copies.splitlines())
        for name in set(self.running) - {"owner"}:
            source = self.folder / "owner" / (for_officials if name in OFFICIALS else for_sites)
            shutil.copytree(source.parent, self.folder / name / "new", dirs_exist_ok=True)
        return re.search("Proposed amendment (0x[0-9a-f]+)", told)[1]

    def accept(self, name, amendment):
        self.call(name, f"accept {name} {amendment} new/federation.toml")
        # From here on the party has this version only in what it has kept.
        shutil.rmtree(self.folder / name / "new")

    def await_rounds(self, name, more):
        self.await_log(name, "answered", len(re.findall("answered", self.log(name))) + more)


def main(folder, stack):
    wire(stack)
    parties, started = KitDeployment(folder, stack), time.monotonic()
    parties.write_project("abc", 0.03, BUGGY)
    parties.provision(("owner", *OFFICIALS, *"abc"))
    parties.await_rounds("a", 1)

    parties.write_project("abc", 0.1, BUGGY)
    amendment = parties.propose()
    parties.kill_and_restart("owner")
    parties.await_log("owner", "the federation is at", 2)
    for name in ("a", "auditor", "b", "aggregator", "c"):
        parties.accept(name, amendment)
        if name in ("a", "auditor"):
            parties.kill_and_restart(name)
    parties.await_log("aggregator", "is in force")
    parties.kill_and_restart("aggregator")
    parties.await_rounds("a", 2)

    parties.write_project("abcd", 0.1, MENDED)
    amendment = parties.propose()
    parties.provision(("d",))
    print(parties.call("c", "amendment c new/federation.toml"), flush=True)
    parties.call("c", f"decline c {amendment}")
    parties.kill_and_restart("c")
    parties.accept("aggregator", amendment)
    parties.kill_and_restart("aggregator")
    for name in ("auditor", "a", "b"):
        parties.accept(name, amendment)
    parties.await_log("aggregator", "is in force", 2)
    adopted = time.monotonic()
    for name in ("b", "d"):
        parties.kill_and_restart(name)
    parties.await_rounds("d", 3)

    parties.await_log("c", "has not accepted")
    parties.running.pop("c").kill()
    print(parties.call("owner", "stop owner"), flush=True)
    until(lambda: all(parties.running[name].poll() is not None for name in ("a", "b", "d", "auditor")), 900)
    assert [parties.running[name].poll() for name in ("a", "b", "d", "auditor")] == [0] * 4, parties.log("auditor")
    verdict = json.loads(parties.call("auditor", "audit verify auditor --json"))
    rounds = json.loads(parties.call("auditor", "audit rounds auditor --json"))
    time.sleep(max(0, adopted + CHALLENGE_SECONDS - time.monotonic()))
    print(f"c: {parties.call('c', 'withdraw c')}", end="")
    stakes = {name: parties.log(name).count("joined, with a stake") for name in "abcd"}
    print("included:", [row["included"] for row in rounds])
    print(
        f"missing: {sum(len(row['missing']) for row in rounds)}; overturned: {verdict['overturned']}; stakes: {stakes}"
    )
    print(f"verified: {verdict['verified']}; {parties.kills} kills; {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as cleanup:
        main(Path(temporary), cleanup)
