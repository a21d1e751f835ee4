"""Each example at small size, on data that the test makes."""

import csv
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import load_model
from sklearn.datasets import load_breast_cancer, load_digits

from fedledger.config.schema import Config
from fedledger.privacy.notices import privacy_notices
from fedledger.training import state_dict
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

from support.projects import ROOT, command, run_here

COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak", "target"]


def patients(data):
    inputs, ill = load_breast_cancer(return_X_y=True)
    for place, name in enumerate(("cleveland", "hungarian", "switzerland", "va")):
        with (data / f"{name}.csv").open("w", newline="") as file:
            rows = np.column_stack([inputs[:, :10], ill])[place::4].tolist()
            rows[5][2] = "?"
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


def pictures(data):
    digits = load_digits()
    for place, (image, label) in enumerate(zip(digits.images[:200], digits.target, strict=False)):
        if label < 2:
            folder = data / ("test" if place % 3 == 0 else "train") / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray((image * 15).astype(np.uint8)).resize((32, 32)).save(folder / f"{place}.png")


def plays(data):
    paragraphs = (ROOT / "LICENSE").read_text().split("\n\n")
    (data / "play.txt").write_text("".join(f"Speaker {place % 3}:\n{it}\n\n" for place, it in enumerate(paragraphs)))


def plays_and_a_model(data):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    plays(data)
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2)).save_pretrained(data / "model")
    ByT5Tokenizer().save_pretrained(data / "model")


def copied(folder, name, make):
    (folder / "given").mkdir()
    make(folder / "given")
    command("init", folder / "project", "--example", name, "--data", folder / "given")
    return folder / "project/federation.toml"


def small(config):
    config.write_text(re.sub(r"(?m)^(nodes|nodes_per_round|rounds) = \d+", r"\1 = 2", config.read_text()))
    return config


def run_at_every_site(config):
    run = run_here(config)
    assert run.verdict.verified
    assert not any(row["missing"] for row in run.rounds)
    return run


@pytest.mark.parametrize(("name", "make"), [("hospitals", patients), ("next-word", plays)])
def test_an_example_lowers_its_loss_and_verifies(tmp_path, name, make):
    first, second = run_at_every_site(small(copied(tmp_path, name, make))).rounds
    assert second["metrics"]["loss"] < first["metrics"]["loss"]


def test_the_cifar_example_learns_to_tell_two_digits_apart(tmp_path):
    config = small(copied(tmp_path, "cifar", pictures))
    config.write_text(config.read_text().replace("[training]", "[training]\nepochs = 2"))
    run, task = run_at_every_site(config), Task(Config.load(config))
    model, (images, labels) = task.model(), task.pairs(task.module.test_dataset())

    def accuracy():
        # By the batch's own statistics, since four steps are too few for BatchNorm's running ones to settle.
        return (model.train()(images).argmax(1) == labels).float().mean()

    assert accuracy() < 0.8
    load_model(model, run.folder / "model.safetensors")
    assert accuracy() > 0.9


def test_the_lora_example_lowers_its_loss_and_sends_only_adapters(tmp_path):
    run = run_at_every_site(small(copied(tmp_path, "lora", plays_and_a_model)))
    first, second = run.rounds
    assert second["metrics"]["loss"] < first["metrics"]["loss"]
    store = run.folder / "store"
    assert (store / "rounds/00001/updates/0.update").stat().st_size < (store / "frozen.safetensors").stat().st_size / 50


def test_each_hospital_sees_its_result_alone_beside_its_result_together(tmp_path):
    run = run_at_every_site(copied(tmp_path, "hospitals", patients))
    header, *lines = command("gain", run.folder).stdout.splitlines()
    assert header.split() == ["node", "site", "examples", "metric", "alone", "together"]
    accuracies = [line.split()[-2:] for line in lines if "accuracy" in line]
    assert len(accuracies) == 4
    assert min(float(figure) for pair in accuracies for figure in pair) > 0.6


def test_the_hospitals_shared_sets_need_no_hospitals_file(tmp_path):
    config, data = copied(tmp_path, "hospitals", patients), tmp_path / "given"
    (data / "va.csv").rename(data / "validation.csv")
    (data / "cleveland.csv").rename(data / "test.csv")
    task = Task(Config.load(config)).module
    assert [len(task.validation_dataset()), len(task.test_dataset())] == [142, 143]


def test_the_hospitals_run_under_local_privacy_and_report_nothing(tmp_path):
    config = copied(tmp_path, "hospitals", patients)
    sites, _, rest = config.read_text().replace("rounds = 30", "rounds = 2").partition("[training]")
    config.write_text(sites + "[training]\nepochs = 1\n" + rest[rest.index("# [privacy]") :].replace("# ", ""))
    run = run_at_every_site(config)
    task = Task(Config.load(config))
    assert "holdout() is not called" in " ".join(privacy_notices(task, None))
    assert load_file(run.folder / "model.safetensors")["feature_mean"].tolist() == list(task.module.TYPICAL)
    layout, weights, frozen = state_dict.split(task.model())
    assert Trainer(task, layout, frozen).turn(0, task.config.data_of(0), 1, weights, None)[1] is None


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(), None),
        (lambda text: text.replace(",", ";").replace(".", ",").encode("cp1252"), None),
        (
            lambda text: (
                text.replace(",", "\t").replace("age", " Age ").replace("?", "#N/A") + "\t" * 10 + "\n\n"
            ).encode(),
            None,
        ),
        (lambda text: f"sep=,\n{text}".encode(), None),
        (lambda text: f"Patients of 1988\n{text}".encode(), "'Patients of 1988'; remove any lines above"),
        (lambda text: text.replace("?", "inf").encode(), "line 7, cp: 'inf' is no number"),
        (lambda text: text.encode("utf-16"), "save it as CSV in UTF-8"),
        (lambda text: text.replace("?", "1. Mai").encode(), "line 7, cp: '1. Mai' is no number"),
        (lambda text: text.replace("?", "1,5").encode(), "line 7: 12 cells"),
    ],
)
def test_a_hospitals_file_as_spreadsheets_save_it(tmp_path, save, words):
    read, path = Task(Config.load(copied(tmp_path, "hospitals", patients))).module.read, tmp_path / "given/va.csv"
    clean = read(path).tensors
    path.write_bytes(save(path.read_text()))
    if words:
        with pytest.raises(ValueError, match=words):
            read(path)
    else:
        torch.testing.assert_close(read(path).tensors, clean, equal_nan=True, rtol=0, atol=0)


def test_a_typeset_minus_is_a_minus(tmp_path):
    number = Task(Config.load(copied(tmp_path, "hospitals", patients))).module.number
    assert number("\N{MINUS SIGN}1,5", "a cell") == -1.5
