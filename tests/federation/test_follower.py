"""The auditor that `run` keeps beside its rounds."""

import psutil
import pytest

from fedledger.auditor import VerificationFailed, verify
from fedledger.config import Config
from fedledger.folder import Folder
from fedledger.lab.attacks.aggregators import OffByOne, corruption
from fedledger.lab.attacks.attack import Cast
from fedledger.lab.attacks.innocents import Ordinary
from fedledger.lab.federation import run as running
from fedledger.lab.federation.nursery import Nursery
from fedledger.lab.grid.theatre import Theatre
from fedledger.learning.task import Task
from fedledger.progress import silent

from support.projects import DIGITS, VALIDATION, project

pytestmark = pytest.mark.xdist_group("follower")


@pytest.fixture(scope="module")
def nursery():
    with Nursery() as started:
        yield started


@pytest.fixture
def run(tmp_path, nursery):
    def with_follower(progress=silent, corrupt=None):
        config = Config.load(project(tmp_path, "nodes = 4\nrounds = 6", DIGITS, VALIDATION))
        host = Theatre(Ordinary(), Cast(Task(config), 0))
        return running.run_on(host, config, Folder(tmp_path / "run"), progress, corrupt, nursery=nursery)

    return with_follower


def test_it_passes_every_check_that_verify_does(run, monkeypatch):
    monkeypatch.setattr(running, "examine", None)
    finished = run()
    assert (finished.verdict.rounds, {*finished.verdict.passed}) == (6, {*verify(finished.folder).passed})


@pytest.mark.parametrize("round", [1, 6])
def test_it_catches_a_wrong_round(run, round):
    with pytest.raises(VerificationFailed, match=f"round {round}, check aggregate"):
        run(corrupt=corruption(OffByOne, round))


def test_the_run_is_audited_although_it_is_killed(run, nursery):
    def kill(label, done, total):
        if (label, done) == ("Training", 3):
            (follower,) = psutil.Process(nursery._process.pid).children()
            follower.kill()

    assert run(kill).verdict.verified
