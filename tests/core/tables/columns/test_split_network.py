"""A split network, and the lab's attacks on the labels."""

import numpy as np
import pytest
import torch

from fedledger.errors import BadInput
from fedledger.lab.leakage.labels import run_label_attacks
from fedledger.reporting.progress import silent
from fedledger.tables.columns.holdings import SiteFolder
from fedledger.tables.columns.network_parts import NetworkParts, inputs_of
from fedledger.tables.columns.split_network import randomised_goals
from fedledger.tables.metrics import area_under_curve
from fedledger.tables.prediction import predict_columns, require_predictor, share_of
from fedledger.tables.reading.csv_file import read_csv
from fedledger.tables.reading.table import typed_table

from support.tables import Chainless, by_columns, loans, write_project

TASK = """
from torch import nn

def bottom(site, inputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3 + len(site)))
"""


def project(folder, label="late", algorithm="split-network", rows=400, **settings):
    sites = by_columns(loans(rows, 0, label), loans(200, 1, label), ["age", "income", label], ["region", "debt", "job"])
    return write_project(folder, sites, algorithm, table={"label": label, "split": "columns"}, **settings)


def test_without_noise_it_trains_as_the_pooled_network_does(tmp_path):
    network = {"label_noise": 0.0, "batch_size": 400, "learning_rate": 0.01}
    split = Chainless(project(tmp_path, rounds=5, network=network))
    split.train()
    parts, columns = (
        NetworkParts(split.config.terms, None),
        [SiteFolder(split.folder(site)).columns() for site in (0, 1)],
    )
    bottoms, top = [parts.bottom(site, columns[site]) for site in (0, 1)], parts.top(32, 1)

    def pooled_loss(frame):
        frame.to_csv(tmp_path / "pooled.csv", index=False)
        file = read_csv(tmp_path / "pooled.csv", "pooled")
        inputs = [inputs_of(own, typed_table(file, own.table)) for own in columns]
        margins = top(torch.cat([bottom(own) for bottom, own in zip(bottoms, inputs, strict=True)], dim=1))[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(margins, torch.tensor(frame.late.to_numpy("f4")))

    for _ in range(5):
        optimiser = torch.optim.Adam(torch.nn.ModuleList([*bottoms, top]).parameters(), 0.01)
        optimiser.zero_grad()
        pooled_loss(loans(400)).backward()
        optimiser.step()
    assert split.metrics()["loss"] == pytest.approx(pooled_loss(loans(200, 1)).item(), abs=0.002)


@pytest.mark.parametrize(("label", "metric", "floor"), [("grade", "auc", 0.8), ("loss", "r2", 0.5)])
def test_it_learns_classes_and_quantities_under_the_default_noise(tmp_path, label, metric, floor):
    assert Chainless(project(tmp_path, label, rounds=4, network={"batch_size": 32})).metrics()[metric] > floor


def test_a_tasks_own_network_survives_a_restart_and_predicts_what_it_reported(tmp_path):
    class Unsteady(Chainless):
        restarted = False

        def ask(self, round, step, requests):
            if round == 2 and step.endswith("finish") and not self.restarted:
                self.restarted = True
                self.restart(1)
            return super().ask(round, step, requests)

    (tmp_path / "task.py").write_text(TASK)
    split = Unsteady(project(tmp_path, task="task.py", rounds=2, network={"batch_size": 50}))
    model, paths = split.train(), split.config.site_tests
    method = require_predictor(split.config.terms, model, split.config.task)
    share = share_of(method, model, 1, split.folder(1), paths[1])
    scored = predict_columns(method, model, split.folder(0), paths[0], {1: share})
    late = loans(200, 1).set_index("id").late[scored["id"]].to_numpy() == 1
    assert len(share.values) == 9
    assert area_under_curve(np.array(scored["probability_1"]), late) == pytest.approx(split.metrics()["auc"], abs=1e-3)


def test_a_task_with_neither_function_is_refused(tmp_path):
    (tmp_path / "task.py").write_text("def model(): ...")
    with pytest.raises(BadInput, match="has neither `def bottom"):
        Chainless(project(tmp_path, task="task.py"))


def test_randomised_labels_are_right_on_average():
    goals = np.array([[1.0] * 5_000 + [0.0] * 15_000])
    noisy = randomised_goals(goals, 0.5, bytes(32))[0]
    assert noisy[:5_000].mean() == pytest.approx(1, abs=0.05)
    assert noisy[5_000:].mean() == pytest.approx(0, abs=0.05)


def test_gradients_give_the_labels_away_unless_they_are_randomised(tmp_path):
    rows = run_label_attacks(project(tmp_path, rounds=1, network={"batch_size": 64}), tmp_path / "out", silent)
    leaks = {row["defence"]: row["attack_auc"] for row in rows if row["attack"] == "gradient direction"}
    assert leaks["label_noise = 0.0"] > 0.97
    assert leaks["label_noise = 0.5"] < 0.87


def test_row_sets_show_more_of_the_labels_than_the_partners_own_columns(tmp_path):
    config = project(tmp_path, algorithm="boosted-trees", rounds=4, trees={"depth": 3})
    leaks = {row["attack"]: row["attack_auc"] for row in run_label_attacks(config, tmp_path / "out", silent)}
    assert leaks["row sets"] > leaks["own columns alone"]
