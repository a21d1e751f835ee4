"""`fetch` and `withdraw`: what a member takes away."""

from pathlib import Path
from typing import Annotated

import typer

from fedledger.errors import BadInput
from fedledger.scripts.console import commands, say
from fedledger.scripts.options import AddressIfUrl, FolderIfUrl, KeyIfUrl, Run, target

app = commands()


@app.command()
def fetch(
    run: Run,
    out: Annotated[Path, typer.Option(help="The .safetensors file to write.")],
    round: Annotated[int | None, typer.Option(min=0, help="The latest if left out; 0 is the starting model.")] = None,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    folder: FolderIfUrl = None,
) -> None:
    """Get a model, checked against its hash on chain."""
    from fedledger.disk import write_durably

    if out.exists():
        raise BadInput(f"{out} exists, and is never overwritten; name another file")
    trail = (named := target(run, address, key, folder)).trail()
    round = trail.finalised if round is None else round
    if round > trail.finalised:
        raise BadInput(f"there is no round {round}; {trail.finalised} rounds are finalised")
    write_durably(out, named.required_archive(trail).model_file(round))
    say(f"Wrote the model of round {round}, {trail.model_hash(round)}, to {out}")


@app.command()
def withdraw(
    run: Run,
    address: AddressIfUrl = None,
    key: KeyIfUrl = None,
    node: Annotated[int | None, typer.Option(min=0, help="The node's index, if RUN is a folder.")] = None,
) -> None:
    """Leave the federation, and collect the stake and any reward that is due."""
    from fedledger.contracts import membership
    from fedledger.lab.federation.keyring import node_key

    named = target(run, address, key)
    with named.writable() as trail:
        stake, reward = membership.withdraw(trail, named.key or node_key(named.folder, trail, node))
    say(f"Withdrew {stake / 10**18:g} ether of stake and {reward / 10**18:g} ether of rewards")


if __name__ == "__main__":
    app()
