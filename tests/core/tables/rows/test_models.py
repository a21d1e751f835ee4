"""Trees and linear models over rows, held to XGBoost and scikit-learn on the pooled rows."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

from fedledger.tables.linear.model_file import load_sklearn
from fedledger.tables.prediction import predict_rows, require_predictor

from support.tables import FEATURES, LABELS, Chainless, in_parts, loans, write_project

NUMBERS = ["age", "income", "debt"]
labels = pytest.mark.parametrize("label", LABELS.values(), ids=LABELS)


def federation(folder, sites, label, test=None, algorithm="boosted-trees", rounds=4, **settings):
    return Chainless(write_project(folder, sites, algorithm, test, {"label": label}, rounds=rounds, **settings))


def predictions(trained):
    """The probabilities or the predicted values for the test file, as `fedledger predict` gives them."""
    model = trained.train()
    scored = pd.DataFrame(predict_rows(require_predictor(trained.config.terms, model), model, trained.config.test))
    shares = scored.filter(like="probability").to_numpy()
    return shares if shares.size else scored.prediction.to_numpy()


@pytest.mark.parametrize("algorithm", ["boosted-trees", "linear"])
@labels
def test_any_partition_of_the_rows_gives_the_same_bytes(tmp_path, algorithm, label):
    frame = loans(label=label)
    unlike = in_parts(frame.sort_values(label), 7, 400)
    unlike[1] = unlike[1].iloc[:, ::-1].rename(columns=str.upper)
    pooled = federation(tmp_path / "pooled", [frame], label, algorithm=algorithm)
    assert federation(tmp_path / "parts", unlike, label, algorithm=algorithm).model_file() == pooled.model_file()


@labels
def test_xgboost_predicts_from_our_file_what_we_do(tmp_path, label):
    test = loans(200, 1, label)
    test.loc[:20, "age"] = np.nan
    trained = federation(tmp_path, in_parts(loans(label=label), 300), label, test, rounds=8)
    booster = xgboost.Booster(model_file=bytearray(trained.model_file()))
    frame = test[FEATURES].astype({"region": "category", "job": "category"})
    ours = predictions(trained)
    theirs = booster.predict(xgboost.DMatrix(frame, enable_categorical=True))
    assert theirs == pytest.approx(ours[:, 1] if label == "late" else ours, abs=1e-5, rel=1e-6)


@labels
def test_the_trees_are_xgboosts_own_where_every_value_has_a_bin(tmp_path, label):
    frame = loans(2000, label=label)
    frame[NUMBERS] = (frame[NUMBERS] / frame[NUMBERS].std()).clip(-2, 3).round()
    frame = frame[[*NUMBERS, label]]
    trained = federation(tmp_path, in_parts(frame, 900), label, frame, trees={"depth": 3})
    objective = {
        "late": {"objective": "binary:logistic", "base_score": 0.5},
        "grade": {"objective": "multi:softprob", "num_class": 3, "base_score": 0.0},
        "loss": {"objective": "reg:squarederror"},
    }[label]
    codes = frame[label].astype("category").cat.codes if label == "grade" else frame[label]
    rows = xgboost.DMatrix(frame[NUMBERS], codes)
    theirs = xgboost.train(objective | {"max_depth": 3, "eta": 0.1, "nthread": 1}, rows, 4).predict(rows)
    ours = predictions(trained)
    assert theirs == pytest.approx(ours[:, 1] if label == "late" else ours, abs=1e-4, rel=1e-5)


def test_the_file_holds_no_hessian_sums_or_gains(tmp_path):
    model = json.loads(federation(tmp_path, [loans()], "late").model_file())
    trees = model["learner"]["gradient_booster"]["model"]["trees"]
    assert {value for tree in trees for value in tree["sum_hessian"]} == {1}
    assert {value for tree in trees for value in tree["loss_changes"]} == {0}


def test_the_reported_auc_is_that_of_the_predictions(tmp_path):
    test = loans(300, 1)
    trained = federation(tmp_path, in_parts(loans(), 300), "late", test)
    assert trained.metrics()["auc"] == pytest.approx(roc_auc_score(test.late, predictions(trained)[:, 1]), abs=1e-6)
    assert trained.metrics()["auc"] > 0.8


@labels
def test_the_linear_model_is_scikit_learns_and_loads_there(tmp_path, label):
    train, test = loans(label=label), loans(100, 1, label)
    trained = federation(tmp_path, in_parts(train, 200), label, test, "linear", rounds=10)
    filled = pd.concat([train, test])[FEATURES].fillna(train[NUMBERS].mean())
    filled[NUMBERS] = (filled[NUMBERS] - filled[NUMBERS][:600].mean()) / filled[NUMBERS][:600].std(ddof=0)
    design = pd.get_dummies(filled).to_numpy(float)
    (tmp_path / "model.json").write_bytes(trained.model_file())
    loaded = load_sklearn(tmp_path / "model.json")
    if label == "loss":
        expected, reloaded = Ridge().fit(design[:600], train.loss).predict(design[600:]), loaded.predict(test)
    else:
        expected = (
            LogisticRegression(tol=1e-10, max_iter=1000).fit(design[:600], train[label]).predict_proba(design[600:])
        )
        reloaded = loaded.predict_proba(test)
    assert predictions(trained) == pytest.approx(expected, abs=1e-4)
    assert reloaded == pytest.approx(predictions(trained), abs=1e-9)


def test_logistic_regression_survives_classes_that_a_column_separates(tmp_path):
    frame = loans().assign(late=lambda rows: (rows.debt > 0).astype(int))
    trained = federation(tmp_path, [frame], "late", frame, "linear", rounds=25, linear={"l2": 1e-6})
    assert trained.metrics()["accuracy"] == 1
