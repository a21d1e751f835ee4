"""A site's state in a real deployment: across restarts, kills, missed deadlines and overturned rounds."""

import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedledger.aggregator.round_computation import RoundComputation
from fedledger.auditor import VerificationFailed
from fedledger.auditor.locator import FederationLocator
from fedledger.config.schema import Config
from fedledger.contracts.site_history import SiteHistory, turn_start
from fedledger.errors import BadInput
from fedledger.lab import run_federation
from fedledger.node.outbox import Outbox
from fedledger.protocol.round_record import UpdateStatus
from fedledger.training.carried_state import CarriedState
from fedledger.training.site_state import TurnStart
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

from support.deployment import TINY, deployment
from support.projects import DIGITS, LINEAR, command, project, run_here

REMEMBERS = """
def train(model, dataset, node):
    node.state.setdefault("rounds", []).append(node.round)
    model.weight.data += len(node.state["rounds"]) * torch.rand(2, 4)
"""
MEAN = 'nodes = 3\nrounds = 4\naggregation.rule = "mean"\n'
ALL_METHODS = '[training]\nmomentum = 0.5\nkeep_optimizer = true\nscaffold = true\nditto = 0.1\nlocal_layers = ["bias"]'


class Killed(BaseException):
    pass


def remembered(verified_store, home, node):
    history = SiteHistory(home, verified_store)
    state = history.read(node, history.last_stored(node, verified_store.ledger.tip))
    return CarriedState.decode(state).loop.own["rounds"]


def remembered_live(live, node):
    return remembered(live.aggregator.verified_store, live.path / f"node-{node}", node)


def store_of(folder):
    locator = FederationLocator.named(folder)
    return locator.required_store(locator.ledger())


@pytest.fixture
def warnings(caplog):
    logger = logging.getLogger("fedledger.contracts.site_history")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def killed(*_):
    raise Killed


def test_a_turn_that_is_killed_before_it_is_signed_counts_once(tmp_path, monkeypatch):
    with deployment(tmp_path, MEAN, TINY, REMEMBERS) as live:
        live.train(1)
        with monkeypatch.context() as patched, pytest.raises(Killed):
            patched.setattr(Outbox, "sign", killed)
            live.train()
        live.sites[0] = live.site(0)
        live.train()
        assert remembered_live(live, 0) == [1, 2, 3, 4]


def test_a_turn_whose_update_never_arrives_leaves_no_trace(tmp_path, monkeypatch):
    with deployment(tmp_path, MEAN, TINY, REMEMBERS) as live:
        live.train(1)
        with monkeypatch.context() as patched, pytest.raises(Killed):
            patched.setattr(Outbox, "sign", killed)
            live.train()
        live.train(1, sites=live.sites[1:])
        live.sites[0] = live.site(0)
        live.train()
        assert remembered_live(live, 0) == [1, 4]


def test_a_site_that_loses_its_state_says_so_and_goes_on(tmp_path, warnings):
    with deployment(tmp_path, MEAN + ALL_METHODS, LINEAR) as live:
        live.train(2)
        assert "missing" not in warnings.text
        shutil.rmtree(tmp_path / "node-0/site-state")
        live.train()
        assert "2.safetensors is missing, so node 0 goes on with no state" in warnings.text
        assert live.ledger.line[-1].nodes(UpdateStatus.INCLUDED) == [0, 1, 2]


def test_a_site_with_a_damaged_state_abstains_until_the_file_is_deleted(tmp_path):
    with deployment(tmp_path, MEAN, TINY, REMEMBERS) as live:
        live.train(2)
        path = next(tmp_path.glob("node-0/site-state/*/0/2.safetensors"))
        path.write_bytes(path.read_bytes()[:-3])
        live.train(1)
        assert live.ledger.line[-1].nodes(UpdateStatus.ABSTAINED) == [0]
        path.unlink()
        live.train()
        assert remembered_live(live, 0) == [1, 4]


def test_overturned_rounds_leave_no_trace(tmp_path):
    class CheatsInRound2(RoundComputation):
        def model(self, context, *arguments):
            model = super().model(context, *arguments)
            return model | {"bias": model["bias"] + 1} if context.number == 2 else model

    config = project(tmp_path, MEAN, TINY, REMEMBERS)
    with pytest.raises(VerificationFailed, match="round 2"):
        run_here(config, corrupt=lambda aggregator: aggregator.compute_with(CheatsInRound2))
    resumed = run_here(config)
    assert resumed.verdict.overturned == [2, 3, 4]
    assert remembered(store_of(resumed.folder), resumed.folder / "private", 1) == [1, 5, 6, 7]


def test_workers_give_the_same_model_and_an_auditor_rebuilds_every_state_from_the_chain(tmp_path):
    config = project(tmp_path, f"nodes = 3\nnodes_per_round = 2\nrounds = 5\n{ALL_METHODS}", LINEAR)
    here, pooled = run_here(config), run_federation(config, tmp_path / "pooled", workers=2)
    assert (here.folder / "model.safetensors").read_bytes() == (pooled.folder / "model.safetensors").read_bytes()

    store = store_of(pooled.folder)
    trainer, start = Trainer(Task(Config.load(config)), store.layout, store.frozen), TurnStart()
    turns = store.turns(0)
    assert len(turns) >= 2
    for round in turns:
        turn = trainer.turn_from(start, 0, None, round, store.model(store.parent(round)), None)
        assert np.array_equal(turn.update.values, store.update(round, 0).values)
        assert turn.state == SiteHistory(pooled.folder / "private", store).read(0, round)
        start = turn_start(store, 0, round, turn.state)
    assert start.outcome is not None


def test_an_honest_site_passes_a_site_audit_under_every_method(tmp_path):
    methods = ALL_METHODS.replace('"bias"', '"2.bias"')
    run = run_here(project(tmp_path, f"nodes = 3\nrounds = 4\n{methods}", DIGITS))
    said = command("audit", "site", run.folder, 1).stdout
    assert said.count("matched: the replay gives the signed update") == 4
    assert "Node 1, passed" in said


def test_local_layers_and_personal_models_work_under_masking_and_stay_out_of_the_store(tmp_path):
    settings = 'nodes = 3\nrounds = 2\naggregation.hiding = "masking"\n[training]\nditto = 0.1\nlocal_layers = ["bias"]'
    run = run_here(project(tmp_path, settings, LINEAR))
    assert run.verdict.verified
    assert list(load_file(run.folder / "store/rounds/00002/model.safetensors")) == ["weight"]
    assert len(list(run.folder.glob("private/site-state/*/*/*.safetensors"))) == 6


LOCAL, CENTRAL = (f'privacy = {{ mode = "{mode}", epsilon = 8.0 }}' for mode in ("local", "central"))


@pytest.mark.parametrize(
    ("method", "other"),
    [
        ("ditto = 0.0", LOCAL),
        ('local_layers = ["bias"]', LOCAL),
        ("keep_optimizer = true", LOCAL),
        ("scaffold = true", LOCAL),
        ("scaffold = true", CENTRAL),
        ("evaluate_only = true", LOCAL),
        ("evaluate_only = true", 'aggregation.hiding = "masking"'),
        ("evaluate_only = true", 'aggregation.optimizer = "momentum"'),
        ("scaffold = true", 'aggregation.hiding = "masking"'),
        ("scaffold = true", 'aggregation.optimizer = "adam"'),
        ('local_layers = ["bias"]', 'aggregation.review = "baffle"'),
    ],
)
def test_state_is_refused_where_it_would_weaken_privacy_or_cannot_work(tmp_path, method, other):
    with pytest.raises(BadInput, match=f"training.{method.split()[0]}"):
        Config.load(project(tmp_path, f"nodes = 3\nrounds = 1\n{other}\n[training]\n{method}", LINEAR))
