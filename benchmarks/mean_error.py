"""How far each round of a finished run with `rule = "mean"` lies from the float mean, in relative L2.

    python benchmarks/mean_error.py RUN [EVERY]

It trains every EVERY-th round again, to compare with the updates as they were before quantisation too.
"""

import sys
from unittest.mock import patch

import numpy as np

from fedledger.auditor.target import Target
from fedledger.learning.state import change
from fedledger.learning.task import Task
from fedledger.learning.training import Trainer
from fedledger.update import Update


def error(found, updates):
    expected = np.mean(updates, axis=0, dtype=np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def main(run, every=1):
    target = Target.named(run)
    archive = target.archive(target.trail())
    layout, stored, unquantised = archive.agreement.layout, [], []
    trainer = Trainer(Task(target.config(None)), layout, archive.frozen)
    for round in archive.trail.line:
        before, updates = archive.model(round.parent), archive.updates(archive.answers(round.number))
        found = change(layout, before, archive.model(round.number))
        stored.append(error(found, updates.floats))
        if round.number % int(every) == 0:
            with patch.object(Update, "quantise", wraps=Update.quantise) as quantise:
                again = [trainer.train(node, None, round.number, before).values for node in updates.nodes]
            assert (np.array(again) == updates.values).all(), "training did not repeat bit for bit"
            unquantised.append(error(found, [call.args[1] for call in quantise.call_args_list]))
    print(f"stored updates: at most {max(stored):.1e} over {len(stored)} rounds")
    print(f"before quantisation: at most {max(unquantised):.1e} over {len(unquantised)} rounds")


if __name__ == "__main__":
    main(*sys.argv[1:])
