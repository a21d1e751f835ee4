"""The receipts that a node keeps. Each proves that the aggregator had its update."""

from pathlib import Path

from fedledger.crypto.eip712 import Domain
from fedledger.errors import BadInput
from fedledger.storage.atomic import write_durably


class Receipts:
    def __init__(self, folder: Path, domain: Domain) -> None:
        self._folder = folder / "receipts" / domain.name

    def keep(self, round: int, root: bytes, signature: bytes) -> None:
        write_durably(self._folder / f"{round}.receipt", root + signature)

    def get(self, round: int) -> tuple[bytes, bytes]:
        """The update's root, and the aggregator's signature."""
        if not (path := self._folder / f"{round}.receipt").is_file():
            raise BadInput(f"there is no receipt {path}; name the node's folder with --node-folder")
        data = path.read_bytes()
        return data[:32], data[32:]
