"""`keys`: encrypted keystores."""

from pathlib import Path

from fedledger.scripts.console import commands, say
from fedledger.scripts.options import password

app = commands("Make and inspect keystores. The password comes from FEDLEDGER_PASSWORD, or is asked for.")


@app.command()
def new(keystores: list[Path]) -> None:
    """Make a keystore at each path, and print its address."""
    from fedledger.crypto.keystore import create_keystore

    chosen = password(new=True)
    for keystore in keystores:
        say(create_keystore(keystore, chosen))


@app.command()
def address(keystore: Path) -> None:
    """Print a keystore's address."""
    from fedledger.crypto.keystore import address_of

    say(address_of(str(keystore.absolute())))


if __name__ == "__main__":
    app()
