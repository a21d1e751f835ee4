"""How often the tests on the records confirm a mark, for honest and for poisoned sites. It needs no chain.

python benchmarks/site_audits/records.py image|table|text [--source PATH] [--seeds 0 1 2] [--sites 4]
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from project import write_project

from fedledger.auditor.site_audit.record_tests import RecordTests
from fedledger.config.schema import Config
from fedledger.training.task import Task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["image", "table", "text"])
    parser.add_argument("--source", help="Fashion-MNIST's folder, or a CSV with an id first and the label last")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sites", type=int, default=4, help="sites for each role and seed")
    parser.add_argument("--size", type=int, default=1200, help="records a site")
    parser.add_argument("--roles", nargs="+")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    rows = defaultdict(list)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            terms = {"nodes": 1, "rounds": 1, "seed": seed}
            config = write_project(Path(folder) / "project", options.kind, options.source, options.size, {}, **terms)
            task = Task(Config.load(config))
            tests, module = RecordTests(task), task.module
            for place, role in enumerate(module.ROLES):
                if options.roles and role not in options.roles:
                    continue
                for index in range(options.sites):
                    torch.manual_seed(10_000 * seed + 100 * place + index)
                    results = tests.run(module.site(index, role), seed, role in module.WITHOUT_TRIGGER)
                    findings = [finding for _, finding in results.marks]
                    shown = results.contradictions
                    poisoned = (
                        int((results.examples.rows[shown.ranked[:10]] < options.size // 10).sum()) if shown else None
                    )
                    rows[role].append((bool(findings), any(finding.confirmed for finding in findings), poisoned))
                    if options.verbose and (findings or role not in module.HONEST):
                        figures = [(*finding.model_dump().values(), mark.background) for mark, finding in results.marks]
                        print(
                            seed, role, index, [[round(value or 0, 2) for value in mark] for mark in figures], poisoned
                        )
    print("role          sites  candidate  confirmed  poisoned among the first ten shown")
    for role, found in rows.items():
        candidates, confirmed, shown = zip(*found, strict=True)
        print(f"{role:13} {len(found):5} {sum(candidates):10} {sum(confirmed):10}  {'' if None in shown else shown}")


if __name__ == "__main__":
    main()
