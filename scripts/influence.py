"""`audit influence`: each site's Shapley value."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.reporting.rows import Row
from fedledger.scripts.console import commands, progress_bar, say
from fedledger.scripts.options import AddressIfUrl, Csv, FolderIfUrl, Json, KeyIfUrl, OwnConfig, Run, target
from fedledger.scripts.output import show

if TYPE_CHECKING:
    from fedledger.auditor.forensics.influence import Influence
    from fedledger.auditor.locator import FederationLocator

app = commands()


@app.command()
def influence(
    run: Run,
    pairs: Annotated[int, typer.Option(min=1, help="Pairs of orders of the nodes to try in each round.")] = 1,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Give each node's Shapley value: its part of the fall in validation loss. It sets no reward."""
    found = influence_of(target(run, address, key, folder), config, pairs)
    ranked = sorted(found.values, key=lambda node: -found.values[node])
    rows: list[Row] = [{"index": node, "name": found.names[node], "influence": found.values[node]} for node in ranked]
    show(rows, as_json, as_csv, ("index", "name", "influence"))
    if not (as_json or as_csv):
        say(f"These add up to the change in validation loss, from {found.first_loss:.4g} to {found.last_loss:.4g}")


def influence_of(named: "FederationLocator", config: Path | None, pairs: int = 1) -> "Influence":
    """Measures a run's Shapley values, with a progress bar."""
    from fedledger.auditor.audit import Audit
    from fedledger.auditor.forensics.influence import measure_influence

    with progress_bar() as progress:
        return measure_influence(Audit(named, named.ledger(), named.config(config)), pairs, progress)


if __name__ == "__main__":
    app()
