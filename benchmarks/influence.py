"""The CPU time of `audit influence` beside that of the run: ten sites of Fashion-MNIST, of which one flips its labels.

python benchmarks/influence.py OUT
"""

import sys
import time
from pathlib import Path

from fedledger.auditor.locator import FederationLocator
from fedledger.lab.grid.cell import run_cell
from fedledger.lab.grid.plan import read_grid
from fedledger.scripts.influence import influence_of

GRID = """
data = "fashion-mnist"
data_folder = "/usr/share/datasets/fashion-mnist"
test = 1000
nodes = 10
hostile = [3]
rounds = 4
attacks = ["label-flip"]
defences = ["mean"]
"""

out = Path(sys.argv[1]).resolve()
out.mkdir()
(out / "grid.toml").write_text(GRID)
cell = read_grid(out / "grid.toml")[-1]
home, start = out / "cells" / cell.name, time.process_time()
run_cell(cell, out)
trained = time.process_time()
found = influence_of(FederationLocator.named(home / "run"), home / "federation.toml")
print(f"run {trained - start:.1f} s, influence {time.process_time() - trained:.1f} s")
print({node: round(value, 4) for node, value in found.values.items()})
print(f"sum {sum(found.values.values()):.6f}, fall in loss {found.first_loss - found.last_loss:.6f}")
