"""Single cells of the lab, on the digits."""

from fedledger.lab.grid.cell import result_of, run_cell
from fedledger.lab.grid.plan import read_grid

TRAINING = "\n[training]\nepochs = 2\nbatch_size = 16\nlearning_rate = 0.05\nmomentum = 0.9\n"


def cell(folder, defence, attack, rounds=6, hostile=2, source='data = "digits"\nvalidation = 200'):
    """Gives its result and its folder. It raises unless the run verifies."""
    defence, attack = (it if it.startswith("{") else f'"{it}"' for it in (defence, attack))
    settings = f"nodes = 12\nseeds = [100]\nrounds = {rounds}\nhostile = {hostile}\n"
    (folder / "grid.toml").write_text(f"{source}\n{settings}defences = [{defence}]\nattacks = [{attack}]{TRAINING}")
    last = read_grid(folder / "grid.toml")[-1]
    if result_of(last, folder) is None:
        run_cell(last, folder)
    return result_of(last, folder), folder / "cells" / last.name
