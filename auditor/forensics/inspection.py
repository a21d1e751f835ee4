"""Which of some inputs may carry a trigger."""

from pathlib import Path

import numpy as np

from fedledger.auditor.audit import Audit
from fedledger.auditor.forensics.attribution import read_examples
from fedledger.auditor.forensics.novelty import Novelty
from fedledger.auditor.forensics.tracing import clean_examples
from fedledger.config.methods import Method
from fedledger.protocol.model_file import encode_weights
from fedledger.reporting.rows import Row
from fedledger.storage.atomic import write_durably
from fedledger.training import state_dict

INSPECTORS = {"features": Novelty}


def inspect(audit: Audit, path: Path, method: Method, out: Path | None) -> list[Row]:
    """Lists the inputs in a file that may carry a trigger.

    `out` gets the flagged inputs, each labelled by the second opinion, or with -1 where that is the model's.
    """
    inspector, validation = method.build(INSPECTORS, "--method"), clean_examples(audit)
    (inputs,) = read_examples(path, ("inputs",))
    with validation.threads(), validation.task.user_code(f"running the model on {path.name}"):
        predicted, second, novel = inspector.inspect(validation, audit.verified_store.model(audit.ledger.tip), inputs)
    flagged = (novel | (predicted != second)).nonzero()[0]
    if out:
        labels = np.where(predicted != second, second, -1)
        write_durably(out, encode_weights({"inputs": state_dict.master(inputs)[flagged], "labels": labels[flagged]}))
    return [
        {"input": row, "class": int(predicted[row]), "second_opinion": int(second[row]), "novel": bool(novel[row])}
        for row in flagged.tolist()
    ]
