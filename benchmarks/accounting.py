"""The epsilon that our noise gives by Google's dp-accounting, for each budget that we were asked to keep.

    python benchmarks/accounting.py

Its Renyi accountant should agree. Its privacy-loss distribution is near exact, so it should be a little lower.
"""

import json
import sys

from peers import as_peer


def peer(multiplier, rate, steps):
    import dp_accounting as dp

    event = dp.GaussianDpEvent(multiplier)
    event = dp.PoissonSampledDpEvent(rate, event) if rate < 1 else event
    return [kind().compose(event, steps).get_epsilon(1e-5) for kind in (dp.rdp.RdpAccountant, dp.pld.PLDAccountant)]


def cases():
    import numpy as np

    from fedledger.config.schema import Terms
    from fedledger.privacy.accounting import CentralDpMechanism, LocalDpBudget
    from fedledger.privacy.dp_sgd import noise_multiplier

    def terms(mode, budget):
        return Terms.model_validate({"nodes": 20, "rounds": 20, "privacy": {"mode": mode, "epsilon": budget}})

    for budget in (1.0, 2.0, 4.0, 8.0):
        mechanism = CentralDpMechanism.for_terms(terms("central", budget), np.ones(100))
        yield f"central, 20 turns|{budget:g}", (mechanism.sigma / mechanism.clip, 1.0, 20)
        multiplier = noise_multiplier(LocalDpBudget.for_terms(terms("local", budget)), 128 / 3000, 24)
        yield f"local, 480 steps of 128 in 3,000|{budget:g}", (multiplier, 128 / 3000, 480)


if __name__ == "__main__":
    if "--as-peer" in sys.argv:
        print(json.dumps([peer(*case) for case in json.loads(sys.argv[-1])]))
    else:
        ours = dict(sorted(cases()))
        print("| Run | Ours | Renyi | Privacy-loss distribution |\n|---|---|---|---|")
        for name, (renyi, exact) in zip(ours, json.loads(as_peer(__file__, json.dumps([*ours.values()]))), strict=True):
            print(f"|{name}|{renyi:.3f}|{exact:.3f}|")
