"""The receipts that a node keeps. Each proves that the aggregator had its update."""

from pathlib import Path

from fedledger.crypto.eip712 import Domain
from fedledger.errors import BadInput
from fedledger.storage.atomic import write_durably


class Receipts:
    """One node's receipts for one federation, a file for each round."""

    def __init__(self, folder: Path, domain: Domain) -> None:
        self._folder = folder / "receipts" / domain.name

    def keep(self, round: int, root: bytes, signature: bytes) -> None:
        """Stores the aggregator's signature of a round's update root."""
        write_durably(self._folder / f"{round}.receipt", root + signature)

    def get(self, round: int) -> tuple[bytes, bytes]:
        """Reads a round's receipt: the update's root, and the aggregator's signature."""
        path = self._folder / f"{round}.receipt"
        if not path.is_file():
            raise BadInput(f"there is no receipt {path}; name the node's folder with --node-folder")
        data = path.read_bytes()
        return data[:32], data[32:]
