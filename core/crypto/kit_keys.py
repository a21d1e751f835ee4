"""A kit's Ethereum key, which is made where the kit is first started and never leaves it."""

import json
import secrets
from collections.abc import Callable

from eth_account import Account
from eth_account.signers.local import LocalAccount

from fedledger.crypto.keystore import create_keystore, open_keystore
from fedledger.errors import BadInput
from fedledger.storage.atomic import write_durably
from fedledger.storage.kit import Kit


def ensure_key(kit: Kit, password: str | None) -> None:
    """Makes the kit's keystore if it has none. Without a `password`, a random one is kept beside it."""
    if kit.keystore.exists():
        return
    if kit.contract:
        raise BadInput(
            f"{kit.keystore} is missing, and the federation knows this party by it; restore it from a backup"
        )
    if password:
        kit.password.unlink(missing_ok=True)
        create_keystore(kit.keystore, password)
        return
    generated = secrets.token_hex(32)
    write_durably(kit.password, generated.encode())
    # 256 random bits need no stretching, which would slow every command.
    keystore = Account.create().encrypt(generated, kdf="pbkdf2", iterations=1)
    write_durably(kit.keystore, json.dumps(keystore).encode())


def unlock_key(kit: Kit, ask_password: Callable[[], str] | None) -> LocalAccount:
    """Decrypts the kit's keystore, with the password that is kept beside it or else the user's own."""
    if kit.password.is_file():
        return open_keystore(kit.keystore, kit.password.read_text("utf-8").strip())
    if ask_password is None:
        raise BadInput(f"{kit.keystore} has a password of your own; decrypt it, and pass it as `key`")
    return open_keystore(kit.keystore, ask_password())
