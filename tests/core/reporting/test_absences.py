"""A site that does not count, and a run that learns nothing, are named wherever their users look."""

import pytest

from fedledger.aggregator.service import run_rounds
from fedledger.auditor.faults import fault_in_words
from fedledger.auditor.queries import Queries
from fedledger.auditor.verdict import Fault, Verdict
from fedledger.errors import Malformed, Stalled
from fedledger.protocol.abstention import Cause
from fedledger.protocol.submission import HEADER_SIZE, MAGIC, Slot
from fedledger.reporting.absence import Turnout
from fedledger.reporting.improvement import improved
from fedledger.reporting.progress import silent
from fedledger.storage.store import update_file

from support.chain import AUDITORS, NODES
from support.deployment import TINY, deployment
from support.projects import DIGITS, LINEAR, command, project, query

RAISES_AT_NODE_1 = """
def train(model, dataset, node):
    if node.index == 1 and node.round > 1:
        raise ValueError("patient Smith")
    model.weight.data += torch.randn(2, 4)
"""
LEAVES_OUT_NODE_2 = "def screen(view): return [node != 2 for node in view.updates.nodes]\n"
NAN_AT_NODE_1 = """
def dataset(node):
    inputs = torch.randn(50, 4)
    inputs[3, 1] = float("nan") if node.index == 1 else 0
    return torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
"""


def run(config, status=0):
    return command("run", config, "--out", config.parent / "run", "--workers", 1, status=status)


@pytest.fixture
def troubled(tmp_path):
    """A finished deployment in which node 1 abstained in round 2, and node 2 was always left out."""
    (tmp_path / "mine.py").write_text(LEAVES_OUT_NODE_2)
    config = 'nodes = 4\nrounds = 2\n[aggregation]\nscreens = ["mine.py:screen"]'
    with deployment(tmp_path, config, TINY, RAISES_AT_NODE_1) as live:
        live.train()
        yield live


def test_a_node_and_the_auditor_learn_its_reasons_and_no_other_node_does(troubled):
    def absences(key, node):
        return " ".join(Queries(troubled.target(key)).node(str(node))["absences"])

    assert Cause.TASK_RAISED.sentence in absences(NODES[1], 1)
    assert Cause.TASK_RAISED.sentence in absences(AUDITORS[0], 1)
    assert Cause.TASK_RAISED.sentence not in absences(NODES[0], 1)
    assert "Abstained in round 2" in absences(NODES[0], 1)
    assert "mine.py:screen" in absences(NODES[2], 2)
    assert "mine.py:screen" not in absences(NODES[0], 2)
    assert troubled.client(NODES[0]).own_reasons() == {}


def test_a_left_out_node_reads_why_in_its_own_log(troubled, monkeypatch):
    said = []
    monkeypatch.setattr("fedledger.node.feedback.log.warning", lambda text, *values: said.append(text % values))
    troubled.sites[2].step()
    assert len(said) == 1
    assert "round 2: this node did not count: left out by the mine.py:screen screen" in said[0]


def test_only_the_signed_cause_leaves_the_site(troubled):
    stored = troubled.folder.store.read(update_file(2, 1))
    verified_store, slot = troubled.aggregator.verified_store, Slot(troubled.federation.domain, 2, 1)
    assert b"Smith" not in stored
    assert verified_store.decode(slot, stored).cause is Cause.TASK_RAISED
    other_cause = stored[:HEADER_SIZE] + b"no-data".ljust(len(stored) - HEADER_SIZE)
    for forged in (other_cause, stored[:HEADER_SIZE], MAGIC + stored[len(MAGIC) :], stored + b" "):
        with pytest.raises(Malformed):
            verified_store.decode(slot, forged)


def test_under_privacy_no_cause_leaves_the_site(tmp_path):
    config = 'nodes = 3\nrounds = 2\n[privacy]\nmode = "central"\nepsilon = 2.0'
    with deployment(tmp_path, config, TINY, RAISES_AT_NODE_1) as live:
        live.train()
        assert len(live.folder.store.read(update_file(2, 1))) == HEADER_SIZE
        assert live.client(NODES[1]).own_reasons() == {}
        assert Queries(live.target(AUDITORS[0])).node("1")["absences"] == []


def test_an_aggregator_that_fails_says_so_on_chain_and_its_nodes_answer_when_it_resumes(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("cannot write /home/secret")

    with deployment(tmp_path, "nodes = 2\nrounds = 1") as live:
        monkeypatch.setattr(live.aggregator, "await_submissions", fail)
        with pytest.raises(OSError, match="secret"):
            run_rounds(live.aggregator, silent)
        assert "its disk or operating system failed" in live.ledger.halted
        assert "secret" not in live.ledger.halted
        assert (
            live.ledger.halted in command("audit", "rounds", live.rpc.url, "--address", live.federation.address).stderr
        )
        monkeypatch.undo()
        live.train()
        assert [round.trained for round in live.ledger.rounds] == [True]


def test_a_stall_gives_the_causes_to_the_operator_and_not_to_the_chain(tmp_path):
    task = RAISES_AT_NODE_1.replace("node.index == 1 and ", "")
    with deployment(tmp_path, "nodes = 2\nrounds = 9", TINY, task) as live:
        with pytest.raises(Stalled, match=Cause.TASK_RAISED.sentence):
            live.train()
        assert len(live.ledger.rounds) == 4
        assert Cause.TASK_RAISED.sentence not in live.ledger.halted


def test_a_site_with_a_nan_is_named_everywhere(tmp_path):
    sites = "".join(f'[[sites]]\nname = "{name}"\n' for name in ("north", "south", "east"))
    summary = run(project(tmp_path, f"rounds = 2\n{sites}", LINEAR, NAN_AT_NODE_1)).stdout
    folder, cause = tmp_path / "run", Cause.NON_FINITE_DATA.sentence
    assert "node 1 (south) never contributed" in summary
    assert cause in summary
    assert cause in (folder / "private/aggregator.log").read_text("utf-8")
    assert cause in (folder / "report.html").read_text("utf-8")
    assert cause in query("node", folder, "south")["absences"][0]


def test_under_privacy_the_summary_has_the_cause_and_the_report_has_not(tmp_path):
    config = 'nodes = 3\nrounds = 2\n[privacy]\nmode = "central"\nepsilon = 2.0'
    summary = run(project(tmp_path, config, LINEAR, NAN_AT_NODE_1)).stdout
    assert "node 1 never contributed" in summary
    assert Cause.NON_FINITE_DATA.sentence in summary
    assert f'title="{Turnout.ABSTAINED}"' not in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_diverged_run_stops_early_and_its_report_says_so(tmp_path):
    config = project(
        tmp_path, 'nodes = 2\nrounds = 9\n[training]\nlearning_rate = 50\n[aggregation]\nrule = "mean"', DIGITS
    )
    assert "training has diverged" in run(config, status=1).stderr
    assert len(query("rounds", tmp_path / "run")) == 3
    assert "<title>Stopped early" in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_run_that_learns_nothing_says_so_and_a_later_failure_withdraws_its_report(tmp_path):
    config = project(tmp_path, "nodes = 2\nrounds = 1\n[training]\nlearning_rate = 1e-5", DIGITS)
    assert "no better than it started" in run(config).stdout
    (tmp_path / "run/store/rounds/00001/model.safetensors").unlink()
    run(config, status=1)
    assert "Verified" not in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ({"loss": 2.3, "accuracy": 0.12}, {"loss": 2.2, "accuracy": 0.11}, False),
        ({"loss": 2.3, "accuracy": 0.1}, {"loss": 4.0, "accuracy": 0.8}, True),
        ({"val_rmse": 9.0}, {"val_rmse": 3.0}, True),
        ({"loss": 2.3}, {"loss": None}, False),
        ({"spread": 1.0}, {"spread": 2.0}, None),
        ({}, {"loss": 1.0}, None),
    ],
)
def test_improvement_is_judged_by_metrics_whose_direction_is_known(start, end, expected):
    assert improved(start, end) is expected


def test_a_failure_shows_no_raw_bytes_and_does_not_put_later_rounds_before_it():
    fault = Fault(round=2, check="inventory", cause=r"found b'\x00\'\xff' there", of_a_round=False)
    verdict = Verdict(
        rounds=15, last_round=15, overturned=[], passed=[], skipped={}, fault=fault, head=None, head_given=False
    )
    cause, extent = fault_in_words(verdict)
    assert cause == "found (bytes not shown) there"
    assert "before it" not in extent
