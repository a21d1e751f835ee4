"""One row for each defence in a grid's results.

fedledger lab run benchmarks/grids/comparison.toml
python benchmarks/comparison.py benchmarks/grids/comparison-results
"""

import json
import sys
from pathlib import Path
from statistics import fmean


def main(results):
    rows, table = json.loads(Path(results, "table.json").read_text()), []
    plain = {row["split"]: row["accuracy"] for row in rows if (row["defence"], row["attack"]) == ("mean", "none")}
    for defence in dict.fromkeys(row["defence"] for row in rows):
        own = [row for row in rows if row["defence"] == defence]
        cost = max(plain[row["split"]] - row["accuracy"] for row in own if row["attack"] == "none")
        backdoor = max(row["attack_success"] or 0 for row in own)
        left_out = fmean(row["honest_left_out"] for row in own)
        table.append((min(row["accuracy"] for row in own), defence, cost, backdoor, left_out))
    print("| Defence | Worst accuracy | Cost unattacked, in points | Worst backdoor success | Honest left out |")
    print("|---" * 5 + "|")
    for worst, defence, cost, backdoor, left_out in sorted(table, reverse=True):
        name = defence.removeprefix("mean with ").removeprefix("mean, review ")
        print(f"| `{name}` | {worst:.1%} | {100 * cost:.1f} | {backdoor:.1%} | {left_out:.1%} |")
    print(f"\n{sum(row['honest_penalised'] for row in rows)} honest nodes were penalised in {len(rows)} runs")


if __name__ == "__main__":
    main(*sys.argv[1:])
