"""The example `hospitals`: federated, with Cleveland's labels inverted, and at each site alone.

    python benchmarks/hospitals.py DATA

DATA holds the example's four files, and `cleveland-miscoded.csv`.
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

from fedledger.examples import copy_example
from fedledger.lab import run_grid


def measure(folder, name, config, seeds):
    (folder / "grid.toml").write_text(f"hostile = 0\nseeds = {seeds}\n{config}")
    rows = run_grid(folder / "grid.toml", folder / "results", workers=1)
    accuracy, left_out = (statistics.fmean(row[key] for row in rows) for key in ("accuracy", "honest_left_out"))
    print(f"{name}: {accuracy:.1%}, {left_out:.1%} left out, {sum(row['honest_penalised'] for row in rows)} penalised")
    return accuracy


def main(data):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        copy_example("hospitals", folder, Path(data))
        config = (folder / "federation.toml").read_text()
        measure(folder, "four hospitals", config, [0, 1, 2])
        measure(folder, "one miscoded", config.replace("cleveland.csv", "cleveland-miscoded.csv"), [0, 1, 2])
        alone = [
            measure(folder, f"{name} alone", re.sub(rf'.*name = "(?!{name}").*\n', "", config), [0])
            for name in re.findall(r'name = "(.*?)"', config)
        ]
        print(f"the single sites' mean: {statistics.fmean(alone):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
