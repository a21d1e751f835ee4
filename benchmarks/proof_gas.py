"""The gas of a true fraud proof against a large model, for each provable rule, on the embedded chain.

python benchmarks/proof_gas.py [NODES] [PARAMETERS]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedledger.aggregator.rules import RULES
from fedledger.protocol.model_file import model_hash

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.arrays import layout_of, stacked
from support.chain import AGGREGATOR, STRANGER, Consortium, embedded
from support.proving import Computed


def gas(network, name, updates, before, wrong_step=False):
    recipe, coordinate = RULES[name]().plan_counted(updates, [1000] * len(updates)), updates.layout.size // 3
    consortium = Consortium(network, len(updates), kernel=recipe.kernel, first_model=model_hash(updates.layout, before))
    honest, federation = Computed.honestly(consortium.federation, before, updates, recipe), consortium.federation
    cheated = replace(honest, after={"p0": honest.after["p0"] + 1}) if wrong_step else honest.off_by_one(coordinate)
    data, proof = cheated.data, (cheated.step_proof if wrong_step else cheated.aggregate_proof)(coordinate)
    consortium.open()
    federation.finalise(AGGREGATOR, data.outcome, data.entries, [it.signature for it in cheated.submissions], [])
    receipt = federation.challenge(STRANGER, 1, proof.function, data.struct, *proof.arguments)
    assert consortium.ledger.rounds[0].void
    return receipt["gasUsed"]


def main(nodes=20, size=11_200_000):
    random = np.random.default_rng(0)
    updates = stacked(layout_of(size), (random.standard_normal(size, np.float32) * 1.3**node for node in range(nodes)))
    before = {"p0": random.standard_normal(size, np.float32)}
    with tempfile.TemporaryDirectory() as folder, embedded(Path(folder)) as network:
        for name in ("mean", "clipped-mean", "median", "trimmed-mean", "sign-vote"):
            print(f"{name}: {gas(network, name, updates, before):,} gas")
        print(f"step to the next model: {gas(network, 'mean', updates, before, wrong_step=True):,} gas")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
