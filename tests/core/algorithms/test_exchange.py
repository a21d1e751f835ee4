"""The `Algorithm` seam, by an algorithm with no task and no updates, whose round has two exchanges."""

import hashlib
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedledger.aggregator.round_computation import RoundComputation
from fedledger.algorithms import factory
from fedledger.algorithms.algorithm import ExchangeAlgorithm, SiteContext, StartingPoint
from fedledger.auditor import VerificationFailed
from fedledger.config import compatibility
from fedledger.config.schema import Config
from fedledger.errors import Malformed
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.protocol.layout import Layout, Tensor
from fedledger.reporting.progress import silent
from fedledger.simulation.keyring import Keyring, account
from fedledger.simulation.run import run_on
from fedledger.storage.run_directory import RunDirectory

from support.deployment import deployment
from support.projects import project

STEPS = ("sum", "spread")
SETTINGS = "nodes = 3\nrounds = 2"
# The nodes hold 3, 6 and 9. Their mean is 6, and their squared deviations add up to 18.
TOTALS_AFTER_TWO_ROUNDS = [36, 36]


@dataclass(frozen=True)
class Numbers:
    config: Config

    def metrics(self, weights):
        return {"sum": float(weights["totals"][0])}


@dataclass(frozen=True)
class Site:
    site: SiteContext

    @property
    def ready(self):
        return self._said("spread") is not None

    def respond(self, step, request):
        own = 3 * (self.site.index + 1)
        response = own if step == "sum" else (own - int(request)) ** 2
        return self.site.write_ahead_log.once(self.site.round.number, step, lambda: str(response).encode())

    def payload(self, update):
        return digest(int(self._said(step)) for step in STEPS)

    def _said(self, step):
        return self.site.write_ahead_log.read(self.site.round.number, step)


def digest(responses):
    return hashlib.sha256(str(list(responses)).encode()).digest()


class SumAndSpread(ExchangeAlgorithm):
    def load(self, config):
        return Numbers(config)

    def starting_point(self, project, defence):
        layout = Layout(tensors=(Tensor(name="totals", shape=(2,), dtype="float32", role="parameter"),))
        return StartingPoint(layout, {"totals": np.zeros(2, np.float32)})

    def check_site(self, project, index, data):
        pass

    def evaluator(self, project, frozen):
        return project

    def party(self, project, site):
        return Site(site)

    def largest_message(self, agreement):
        return 32

    def exchange(self, context, channel):
        sums = channel.exchange("sum", dict.fromkeys(context.members, b""))
        mean = sum(map(int, sums.values())) // len(sums)
        spreads = channel.exchange("spread", dict.fromkeys(sums, str(mean).encode()))
        return {str(node): np.array([int(sums[node]), int(spreads[node])]) for node in spreads}

    def contributors(self, context, transcript, payloads):
        if any(payloads.get(int(node)) != digest(said.tolist()) for node, said in transcript.items()):
            raise Malformed("a node did not say that")
        return sorted(map(int, transcript))

    def replay(self, context, transcript):
        return {"totals": context.model["totals"] + sum(transcript.values()).astype(np.float32)}


class NodesHere:
    def start(self, aggregator, folder, url):
        self.aggregator, self.keys = aggregator, Keyring.of(folder).nodes
        outbox = Outbox.of(folder.private, aggregator.verified_store)
        self.participant = Participant(aggregator.task, aggregator.verified_store, outbox)

    def gather(self, round):
        for node in round.selected:
            submission = self.participant.submission(account(self.keys[node]), node, None, round.number).submission
            self.aggregator.inbox.accept(round.number, self.aggregator.ledger.nodes[node], submission.encode())

    def stop(self):
        pass


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    """The toy takes the default algorithm's name, and that name no longer stands for FedAvg."""
    monkeypatch.setitem(factory.ALGORITHMS, compatibility.FEDAVG, SumAndSpread)
    monkeypatch.setattr(compatibility, "FEDAVG", "another name")


def run(folder, corrupt=None):
    config = Config.load(project(folder, SETTINGS, ""))
    return run_on(NodesHere(), config, RunDirectory(folder / "run"), silent, corrupt)


def test_a_run_learns_from_its_exchanges_and_verifies(tmp_path):
    finished = run(tmp_path)
    assert load_file(finished.folder / "model.safetensors")["totals"].tolist() == TOTALS_AFTER_TWO_ROUNDS
    assert [row["included"] for row in finished.rounds] == [[0, 1, 2]] * 2
    assert finished.verdict.verified


def test_a_model_that_the_transcript_does_not_give_fails_the_audit(tmp_path):
    class Inflates(RoundComputation):
        def model(self, *arguments):
            return {"totals": super().model(*arguments)["totals"] + 1}

    with pytest.raises(VerificationFailed, match="round 1, check step"):
        run(tmp_path, lambda aggregator: aggregator.compute_with(Inflates))


def test_node_services_take_part_over_http(tmp_path):
    with deployment(tmp_path, SETTINGS, "") as live:
        rounds = threading.Thread(target=live.aggregator.run, args=(live.aggregator.await_submissions, silent))
        rounds.daemon = True
        rounds.start()
        for _ in range(1000):
            for site in live.sites:
                site.step()
            rounds.join(0.05)
            if not rounds.is_alive():
                break
        assert load_file(live.folder.model)["totals"].tolist() == TOTALS_AFTER_TWO_ROUNDS
        assert live.watcher().step()


def test_no_party_imports_torch_before_it_loads_a_task():
    modules = ["aggregator.service", "aggregator.deployment", "node.service", "auditor.watch", "simulation.run"]
    code = f"import sys, {', '.join(f'fedledger.{name}' for name in modules)}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "False"
