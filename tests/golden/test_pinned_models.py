"""Final models that `seed` fixes. A refactoring changes none of them; a deliberate change of behaviour pins them again.

`FEDLEDGER_PIN=1 pytest tests/golden/test_pinned_models.py -n 0` writes the hashes of the present code.
"""

import json
import os
from pathlib import Path

import pytest

from support.projects import project, run_here

HASHES = Path(__file__).with_name("model_hashes.json")
# Subgradient steps on a hinge loss in Python's own floats, which round alike on every processor.
EXACT_TRAINING = """
import math

def train(model, dataset, node):
    weight = model.weight.tolist()
    inputs, targets = dataset.tensors
    for row, target in zip(inputs.tolist(), targets.tolist()):
        right, wrong = weight[target], weight[1 - target]
        if math.fsum((a - b) * x for a, b, x in zip(right, wrong, row)) < 1:
            weight[target] = [a + 0.004 * x for a, x in zip(right, row)]
            weight[1 - target] = [b - 0.003 * x for b, x in zip(wrong, row)]
    with torch.no_grad():
        model.weight.copy_(torch.tensor(weight))
"""
SETTINGS = {
    "default": "",
    "sampled": "nodes_per_round = 3",
    "mean-by-examples": 'aggregation = { rule = "mean", examples_cap = 100 }',
    "median": 'aggregation = { rule = "median" }',
    "multi-krum": 'aggregation = { rule = { use = "multi-krum", hostile = 1 } }',
    "geometric-median": 'aggregation = { rule = "geometric-median" }',
    "centered-clipping": 'aggregation = { rule = "centered-clipping" }',
    "sign-vote": 'aggregation = { rule = "sign-vote" }',
    "adam": 'aggregation = { rule = "mean", optimizer = "adam" }',
    "masking": 'aggregation = { hiding = "masking" }',
    "homomorphic": 'aggregation = { hiding = "homomorphic" }',
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_final_model_has_its_pinned_hash(tmp_path, name):
    task = Path(__file__).with_name("task.py").read_text("utf-8")
    run = run_here(project(tmp_path, f"nodes = 5\nrounds = 3\n{SETTINGS[name]}", task, EXACT_TRAINING))
    hashes = json.loads(HASHES.read_text("utf-8"))
    if os.environ.get("FEDLEDGER_PIN"):
        hashes[name] = run.rounds[-1]["model_hash"]
        HASHES.write_text(json.dumps(hashes, indent=1) + "\n", "utf-8")
    assert run.rounds[-1]["model_hash"] == hashes[name]
