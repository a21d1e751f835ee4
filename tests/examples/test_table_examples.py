"""The examples on tables, with a small made-up file in place of the credit data."""

import runpy

import numpy as np
import pandas as pd
import pytest

from fedledger.examples import copy_example

from support.tables import Chainless


@pytest.mark.parametrize("name", ["banks", "bank-and-partner"])
def test_an_example_splits_its_data_and_learns_from_every_site(tmp_path, name):
    rng = np.random.default_rng(0)
    columns = ["LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "PAY_0"]
    clients = pd.DataFrame(rng.integers(0, 3, (300, 5)), columns=columns)
    clients = clients.assign(ID=range(300), AGE=rng.integers(20, 50, 300), default=(clients.PAY_0 > 1).astype(int))
    (tmp_path / "data").mkdir()
    clients.to_csv(tmp_path / "data/credit-default.csv", index=False)
    copy_example(name, tmp_path / name, tmp_path / "data")
    runpy.run_path(tmp_path / name / "split.py")
    assert Chainless(tmp_path / name / "federation.toml").metrics()["auc"] == 1
