"""How far each round of a finished run with `rule = "mean"` lies from the float mean, in relative L2.

    python benchmarks/mean_error.py RUN [EVERY]

It trains every EVERY-th round again, to compare with the updates as they were before quantisation too.
"""

import sys
from unittest.mock import patch

import numpy as np

from fedledger.auditor.locator import FederationLocator
from fedledger.protocol.update import Update
from fedledger.training.state_dict import change
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer


def error(found, updates):
    expected = np.mean(updates, axis=0, dtype=np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def main(run, every=1):
    target = FederationLocator.named(run)
    verified_store = target.verified_store(target.ledger())
    layout, stored, unquantised = verified_store.agreement.layout, [], []
    trainer = Trainer(Task(target.config(None)), layout, verified_store.frozen)
    for round in verified_store.ledger.line:
        before, updates = (
            verified_store.model(round.parent),
            verified_store.updates(verified_store.submissions(round.number)),
        )
        found = change(layout, before, verified_store.model(round.number))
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
