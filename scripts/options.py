"""The arguments that several commands take."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.errors import BadInput

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

    from fedledger.auditor.locator import FederationLocator
    from fedledger.config.methods import Method

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="Your copy of federation.toml.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, your kit, or a chain's URL.")]
Rpc = Annotated[str, typer.Option(envvar="FEDLEDGER_RPC", help="The chain's URL.")]
Address = Annotated[str, typer.Option(envvar="FEDLEDGER_ADDRESS", help="The contract.")]
AddressIfUrl = Annotated[str | None, typer.Option(envvar="FEDLEDGER_ADDRESS", help="The contract, if RUN is a URL.")]
Key = Annotated[Path, typer.Option(help="Your keystore.")]
KeyIfUrl = Annotated[Path | None, typer.Option(help="Your keystore, if RUN is a URL.")]
FolderIfUrl = Annotated[Path | None, typer.Option(help="The aggregator's folder, to read in place of its server.")]
NodeIfFolder = Annotated[int | None, typer.Option(min=0, help="The node's index, if RUN is a folder.")]
Host = Annotated[str, typer.Option(help="Anything but loopback needs TLS.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
TlsCert = Annotated[Path | None, typer.Option(help="A PEM certificate chain.")]
TlsKey = Annotated[Path | None, typer.Option(help="The certificate's private key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
OwnConfig = Annotated[Path | None, typer.Option(help="Your own copy of federation.toml; its task is run.")]
Head = Annotated[str | None, typer.Option(help="A block hash that you saw earlier, which the chain must still hold.")]
StoreUrl = Annotated[
    str | None, typer.Option(help="Keep the store here, as s3://BUCKET/PREFIX, and not in the folder.")
]
Device = Annotated[
    str | None, typer.Option(envvar="FEDLEDGER_DEVICE", help="cpu, mps, cuda or cuda:N; the best if left out.")
]
TensorBoard = Annotated[Path | None, typer.Option(help="A folder to write each round's figures to.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")]
GpuShare = Annotated[float, typer.Option(min=0, max=1, help="The share of a card that each Ray task takes.")]

DEFAULT_RPC = "http://127.0.0.1:8545"


def password(new: bool = False) -> str:
    """The keystore's password, from FEDLEDGER_PASSWORD or the terminal. A `new` one is asked for twice."""
    given = os.environ.get("FEDLEDGER_PASSWORD")
    if given:
        return given
    if not sys.stdin.isatty():
        raise BadInput("a keystore needs a password, and there is no terminal to ask on; set FEDLEDGER_PASSWORD")
    return str(typer.prompt("Keystore password", hide_input=True, confirmation_prompt=new, err=True))


def unlock(keystore: Path) -> "LocalAccount":
    """Decrypts a keystore with the user's password."""
    from fedledger.crypto.keystore import open_keystore

    return open_keystore(keystore, password())


def target(run: str, address: str | None, key: Path | None, folder: Path | None = None) -> "FederationLocator":
    """Locates the federation that a command's RUN and options name. A kit brings its own key, unless one is given."""
    from fedledger.auditor.locator import FederationLocator

    signer = unlock(key) if key else None
    home = node_folder(key, None) if key else None
    return FederationLocator.named(run, address, signer, folder, confirmations(), home, password)


def auditor_key(named: "FederationLocator") -> "LocalAccount":
    """The key given on the command line or, in a folder that `run` wrote, its auditor's."""
    from fedledger.simulation.keyring import role_key

    return named.key or role_key(named.folder, "auditor")


def method(text: str) -> "Method":
    """Parses a method from the command line: a name, or an inline table as in a config."""
    import tomllib

    from fedledger.config.loading import check_settings
    from fedledger.config.methods import Method

    if not text.lstrip().startswith("{"):
        return check_settings({"use": text.strip()}, Method, "the method")
    try:
        table = tomllib.loads(f"method = {text}")["method"]
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f'{text} is no table: {error}; write it as {{ use = "NAME", setting = 1 }}') from None
    return check_settings(table, Method, "the method")


def require_new(path: Path | None) -> None:
    """Refuses an output path that exists."""
    if path and path.exists():
        raise BadInput(f"{path} exists, and is never overwritten; name another file")


def confirmations() -> int:
    """The blocks that must follow one before it counts, from FEDLEDGER_CONFIRMATIONS."""
    given = os.environ.get("FEDLEDGER_CONFIRMATIONS", "").strip() or "0"
    if not given.isdecimal():
        raise BadInput(f"FEDLEDGER_CONFIRMATIONS is {given!r}; set it to a whole number of blocks")
    return int(given)


def node_folder(keystore: Path, named: Path | None) -> Path:
    """A node's own folder: the one named, or one beside its keystore."""
    return named or keystore.with_name(f"{keystore.name}.node")


@contextmanager
def on_device(name: str | None) -> Iterator[None]:
    """Selects the torch device within the block. It goes through the environment, so that workers use it too."""
    before = os.environ.get("FEDLEDGER_DEVICE", "")
    os.environ["FEDLEDGER_DEVICE"] = name or ""
    try:
        yield
    finally:
        os.environ["FEDLEDGER_DEVICE"] = before
