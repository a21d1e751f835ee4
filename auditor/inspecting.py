"""Which of some inputs may carry a trigger."""

from pathlib import Path

from fedledger.auditor.audit import Audit
from fedledger.auditor.tracing import clean_examples
from fedledger.disk import write_durably
from fedledger.learning import state
from fedledger.learning.blame import read_examples
from fedledger.learning.novelty import Novelty
from fedledger.methods import Method
from fedledger.model import encode_weights
from fedledger.rows import Row

INSPECTORS = {"features": Novelty}


def inspect(audit: Audit, path: Path, method: Method, out: Path | None) -> list[Row]:
    """`out` gets the flagged inputs, each labelled by the second opinion, or with -1 where that is the model's."""
    inspector, validation = method.build(INSPECTORS, "--method"), clean_examples(audit)
    (inputs,) = read_examples(path, ("inputs",))
    with validation.threads(), validation.task.blamed(f"running the model on {path.name}"):
        said, second, novel = inspector.inspect(validation, audit.archive.model(audit.trail.tip), inputs)
    flagged = (novel | (said != second)).nonzero()[0]
    if out:
        labels = (second + 1) * (said != second) - 1
        write_durably(out, encode_weights({"inputs": state.master(inputs)[flagged], "labels": labels[flagged]}))
    return [
        {"input": int(it), "class": int(said[it]), "second_opinion": int(second[it]), "novel": bool(novel[it])}
        for it in flagged
    ]
