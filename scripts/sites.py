"""`gain`, `evaluate` and `fetch --personal`: a site's own results. Nothing of them leaves the machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.errors import BadInput, Failure
from fedledger.reporting.rows import Row, counted
from fedledger.scripts.console import commands, complain, progress_bar, say
from fedledger.scripts.options import (
    AddressIfUrl,
    ConfigFile,
    Csv,
    Device,
    Json,
    KeyIfUrl,
    OwnConfig,
    Run,
    on_device,
    target,
)
from fedledger.scripts.output import show

if TYPE_CHECKING:
    from fedledger.auditor.locator import FederationLocator
    from fedledger.config.schema import Config
    from fedledger.contracts.ledger import Ledger
    from fedledger.node.results import SiteResult, Sites

OneSite = Annotated[int | None, typer.Option(min=0, help="Only this node, by its index.")]
SiteData = Annotated[Path | None, typer.Option(help="That site's data, if the config does not name it.")]
NodeFolder = Annotated[Path | None, typer.Option(help="Your node's folder, if it was started with --folder.")]

app = commands()


@app.command()
def gain(
    run: Run,
    node: OneSite = None,
    data: SiteData = None,
    config: OwnConfig = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    node_folder: NodeFolder = None,
    device: Device = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Train a site alone for as long, and compare that with the federated model on its own holdout."""
    from fedledger.contracts.projects import HeldProjects
    from fedledger.node.results import compare_with_alone

    _require_one_format(as_json, as_csv)
    named = target(run, address, key)
    ledger = named.ledger()
    node, home = _own_site(named, ledger, node, node_folder)
    verified_store = named.required_store(ledger)
    projects = HeldProjects(ledger, named.trusted_home, named.config(config))
    own = projects.for_agreement(verified_store.agreement_at(ledger.tip))
    if own is None:
        raise BadInput("training alone runs the task; give your own copy of the last round's config with --config")
    kit_data = named.kit.data if named.kit else None
    sites = _sites(own, node, data or kit_data, len(ledger.nodes))
    with on_device(device), progress_bar() as progress:
        results = compare_with_alone(own, verified_store, home, sites, progress)
    _show(results, ("alone", "together", "personal"), as_json, as_csv)


@app.command()
def evaluate(
    config: ConfigFile,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A .safetensors file of the task's model.")],
    node: OneSite = None,
    data: SiteData = None,
    device: Device = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Measure a given model on each site's holdout, and train nothing."""
    from fedledger.config.schema import Config

    _require_one_format(as_json, as_csv)
    own = Config.load(config)
    sites = _sites(own, node, data, own.terms.nodes)
    if not model.is_file():
        raise BadInput(f"{model} is no file; name the model's .safetensors file")
    from fedledger.node.results import evaluate_at_sites

    with on_device(device), progress_bar() as progress:
        results = evaluate_at_sites(own, model, sites, progress)
    _show(results, ("value",), as_json, as_csv)


def write_personal_model(
    named: "FederationLocator", ledger: "Ledger", round: int, node: int | None, node_folder: Path | None, out: Path
) -> None:
    """Writes the caller's own model as of a round, for `fetch --personal`."""
    from fedledger.node.results import personal_model
    from fedledger.protocol.model_file import encode_weights
    from fedledger.storage.atomic import write_durably

    node, home = _own_site(named, ledger, node, node_folder)
    if node is None:
        raise BadInput(f"say whose personal model with --node, from 0 to {len(ledger.nodes) - 1}")
    write_durably(out, encode_weights(personal_model(named.required_store(ledger), home, node, round)))
    say(f"Wrote node {node}'s personal model as of round {round} to {out}. It is the site's own, and not on chain")


def save_personal_model(named: "FederationLocator", ledger: "Ledger", node_folder: Path | None = None) -> None:
    """Saves a deployed site's personal model, if it has one, while it may still read what that is built on.

    Trouble here is only a warning, since it must not hold up a withdrawal.
    """
    from fedledger.node.personal_copy import keep_personal_model

    node = ledger.node_at.get(named.key.address) if named.key else None
    home = node_folder or named.home
    if named.url is None or node is None or home is None or not ledger.may_read_models(node):
        return
    try:
        path = keep_personal_model(named.required_store(ledger), home, node, named.kit.path if named.kit else home)
    except Failure as error:
        complain(f"if this site has a personal model, it could not be saved: {error}", "warning")
        return
    if path:
        say(f"Personal model: {path}")


def _own_site(
    named: "FederationLocator", ledger: "Ledger", node: int | None, node_folder: Path | None
) -> tuple[int | None, Path]:
    """Returns the caller's node and the folder of its state. In a folder that `run` wrote, that is any node or all."""
    if named.url is None:
        assert named.folder
        if node is not None and node >= len(ledger.nodes):
            raise BadInput(f"--node: there is no node {node}; use 0 to {len(ledger.nodes) - 1}")
        return node, named.folder.private
    if named.key is None or named.home is None:
        raise BadInput("a chain's URL needs your node's keystore too; give --key")
    own = ledger.node_at.get(named.key.address)
    if own is None:
        raise BadInput(f"{named.key.address} is no node here; only a site has data and a model of its own")
    if node not in (None, own.index):
        raise BadInput(f"--node: this key is that of node {own.index}; leave the option out")
    return own.index, node_folder or named.home


def _sites(config: "Config", node: int | None, data: Path | None, count: int) -> "Sites":
    count = min(count, config.terms.nodes)
    if node is None:
        if data:
            raise BadInput("--data: it is one site's; say which with --node")
        return {index: config.data_of(index) for index in range(count)}
    if node >= count:
        raise BadInput(f"--node: there is no node {node}; use 0 to {count - 1}")
    return {node: data or config.data_of(node)}


def _require_one_format(as_json: bool, as_csv: bool) -> None:
    """Refuses at once what `show` would refuse only after the work."""
    if as_json and as_csv:
        raise BadInput("--json and --csv exclude each other; give one")


def _show(results: list["SiteResult"], models: Sequence[str], as_json: bool, as_csv: bool) -> None:
    """Prints a row for each site and metric, with a column for each model."""
    rows: list[Row] = []
    for result in results:
        site = {"node": result.index, "site": result.name, "examples": result.examples}
        for metric in dict.fromkeys(name for metrics in result.metrics.values() for name in metrics):
            rows.append(site | {"metric": metric} | {name: result.metrics.get(name, {}).get(metric) for name in models})
    if rows:
        show(rows, as_json, as_csv, ("node", "site", "examples", "metric", *models))
    failed = [result for result in results if result.problem]
    if failed:
        raise Failure(f"the result is incomplete at {counted(len(failed), 'site')}; the lines above say why")


if __name__ == "__main__":
    app()
