"""Objective perturbation at epsilon 1 beside diffprivlib's, on the credit data.

diffprivlib 0.6.6 does not import beside scikit-learn 1.9, so run this in an environment with scikit-learn 1.5.
"""

import runpy
from pathlib import Path

import numpy as np
from diffprivlib.models import LogisticRegression

from fedledger.crypto.csprng import Csprng
from fedledger.lab.systems.perturbation import ObjectivePerturbation, unit_rows

DRAWS = 20

credit = runpy.run_path(str(Path(__file__).with_name("credit.py")))
rows, labels, tested = (
    unit_rows(credit["features"].double().numpy()),
    credit["labels"].numpy(),
    credit["tested"].numpy(),
)
train, method = (rows[~tested], labels[~tested]), ObjectivePerturbation()


def ours():
    return (rows[tested] @ method.fit(*train, 2, Csprng())).argmax(1)


def theirs():
    model = LogisticRegression(epsilon=1, data_norm=1, C=1 / (len(train[1]) * method.penalty), fit_intercept=False)
    return model.fit(*train).predict(rows[tested])


for name, predict in (("fedledger", ours), ("diffprivlib", theirs)):
    accuracies = [(predict() == labels[tested]).mean() for _ in range(DRAWS)]
    print(f"{name}: {np.mean(accuracies):.2%}, with a deviation of {np.std(accuracies):.2%} over {DRAWS} draws")
