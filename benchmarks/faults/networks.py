"""The commands of `docs/deploy-by-hand.md`, each party in its own network namespace, under loss and a partition.

    python benchmarks/faults/networks.py

It needs root, iproute2, nftables and openssl. The namespaces reach nothing but each other.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from parties import NODES, PASSWORD, keystore, until

ROUNDS = 4
HOSTS = {name: f"192.0.2.{place}" for place, name in enumerate(("chain", "aggregator", "auditor", "owner", *NODES), 1)}
MANUAL = (
    (Path(__file__).parents[2] / "docs/deploy-by-hand.md")
    .read_text()
    .replace("DNS:", "IP:")
    .replace("/opt/fedledger/bin/", "")
)
for server in ("chain", "aggregator"):
    MANUAL = MANUAL.replace(f"{server}.example.org", HOSTS[server])
CERTIFICATES, FOUNDING = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
SERVICES = dict(zip(("chain", "aggregator", "node", "auditor"), re.findall(r"ExecStart=(.*)", MANUAL), strict=True))
SETTINGS = dict(re.findall(r"^(FEDLEDGER_(?:RPC|CA|LOG))=(.*)", MANUAL, re.MULTILINE)) | PASSWORD


def space(name):
    return f"fedledger-{os.getpid()}-{name}"


def inside(name, script):
    return ["ip", "netns", "exec", space(name), "bash", "-ec", script]


def wire(stack):
    for name in ("switch", *HOSTS):
        subprocess.run(["ip", "netns", "add", space(name)], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", space(name)])
    subprocess.run(inside("switch", "ip link add switch type bridge; ip link set switch up"), check=True)
    for name, address in HOSTS.items():
        cable = f"ip link add name to-{name} type veth peer name eth0 netns {space(name)}"
        subprocess.run(inside("switch", f"{cable}; ip link set to-{name} master switch up"), check=True)
        subprocess.run(inside(name, f"ip address add {address}/24 dev eth0; ip link set eth0 up"), check=True)


def lose(name, percent):
    """Of the packets that reach this party."""
    drop = f"numgen random mod 1000 <= {10 * percent - 1} drop;" if percent else ""
    rules = f"flush ruleset; table ip loss {{ chain in {{ type filter hook input priority 0; {drop} }}; }}"
    subprocess.run(inside(name, f"nft '{rules}'"), check=True)


def main(folder, stack):
    wire(stack)
    subprocess.run(["bash", "-ec", CERTIFICATES], cwd=folder, check=True, capture_output=True)
    addresses = {}
    for name in HOSTS:
        project = folder / name / "project"
        project.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("task.py"), project)
        (project / "federation.toml").write_text(f'task = "task.py"\nnodes = 3\nrounds = {ROUNDS}\n')
        own_files = [f"{name}.pem", f"{name}.key"] if name in ("chain", "aggregator") else []
        for file in ("ca.pem", *own_files):
            shutil.copy(folder / file, folder / name)
        addresses[name.upper()] = keystore(folder / name / "key.json")
    environment = os.environ | SETTINGS | addresses | {"NODES": " ".join(addresses[it.upper()] for it in NODES)}

    def call(name, script):
        return subprocess.check_output(inside(name, script), cwd=folder / name, env=environment, text=True)

    def start(name):
        with (folder / name / "log").open("w") as log:
            command = inside(name, "exec " + SERVICES["node" if name in NODES else name])
            process = subprocess.Popen(command, cwd=folder / name, env=environment, stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def said(name, words):
        until(lambda: words in (folder / name / "log").read_text())

    chain = start("chain")
    said("chain", "https://")
    environment["FEDLEDGER_ADDRESS"] = call("owner", f"{FOUNDING}echo $FEDLEDGER_ADDRESS").split()[-1]
    shutil.move(folder / "owner/federation", folder / "aggregator")
    chain.kill()

    # Every party starts before the one that it needs.
    started, clients = time.monotonic(), []
    for name in (*NODES, "auditor", "aggregator"):
        clients.append(start(name))
        said(name, "waiting")
    start("chain")
    said("a", "round 1: answered")
    lose("aggregator", 100)
    lose("b", 100)
    time.sleep(20)
    for name in HOSTS:
        lose(name, 20)
    assert [client.wait(1500) for client in clients[:4]] == [0] * 4
    seconds = time.monotonic() - started
    for name in HOSTS:
        lose(name, 0)
    verdict = json.loads(
        call("auditor", "fedledger audit verify $FEDLEDGER_RPC --key key.json --config project/federation.toml --json")
    )
    rounds = json.loads(call("owner", "fedledger audit rounds $FEDLEDGER_RPC --json"))
    print(f"verified: {verdict['verified']}; missing: {[row['missing'] for row in rounds]}; {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as cleanup:
        main(Path(temporary), cleanup)
