"""Keys in standard encrypted Ethereum keystores."""

import json
from pathlib import Path

from eth_account import Account
from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress
from eth_utils.address import is_checksum_address, is_checksum_formatted_address, is_hex_address, to_checksum_address

from fedledger.errors import BadInput
from fedledger.storage.atomic import write_durably


def create_keystore(path: Path, password: str) -> ChecksumAddress:
    """Writes a new key to an encrypted keystore, and returns its address."""
    if path.exists():
        raise BadInput(f"{path} exists, and a key is never overwritten; name another file")
    key = Account.create()
    write_durably(path, json.dumps(key.encrypt(password)).encode())
    return to_checksum_address(key.address)


def open_keystore(path: Path, password: str) -> LocalAccount:
    """Decrypts a keystore's key."""
    keystore = _read(path)
    try:
        key: LocalAccount = Account.from_key(Account.decrypt(keystore, password))
    except (ValueError, KeyError, NotImplementedError):
        raise BadInput(f"cannot open {path}: the password is wrong, or the keystore is damaged") from None
    return key


def address_of(text: str) -> ChecksumAddress:
    """The address that a user has given, either as such or as the path of a keystore."""
    text = text.strip()
    if not text.startswith("0x"):
        return to_checksum_address(_read(Path(text))["address"])
    if not is_hex_address(text):
        raise BadInput(f"{text} is not an address; it needs 0x and 40 hexadecimal digits")
    if is_checksum_formatted_address(text) and not is_checksum_address(text):
        raise BadInput(f"{text} fails its checksum, so it is probably mistyped; copy it again")
    return to_checksum_address(text)


def _read(path: Path) -> dict[str, str]:
    try:
        keystore: dict[str, str] = json.loads(path.read_bytes())
        to_checksum_address(keystore["address"])
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; `fedledger keys new` makes a keystore") from None
    except (ValueError, KeyError, TypeError):
        raise BadInput(f"{path} is not an Ethereum keystore; `fedledger keys new` makes one") from None
    return keystore
