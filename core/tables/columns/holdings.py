"""What a site holds when the table is split by columns: its files, its secrets, and its folder."""

import hashlib
import secrets
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fedledger.config.tables import TableSettings
from fedledger.crypto.seeds import derive
from fedledger.errors import BadInput
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.protocol.model_file import decode_weights, encode_weights
from fedledger.storage.atomic import write_durably
from fedledger.tables.columns.encrypted_product import EncryptedAnswers, EncryptedVectors, key_pair
from fedledger.tables.columns.masked_product import MaskedAnswers, MaskedMatrices, MaskedVectors
from fedledger.tables.columns.product import MatrixSide, VectorSide
from fedledger.tables.linear.design import LinearFeature
from fedledger.tables.messages import bytes_array, digest_of, document_in
from fedledger.tables.reading.csv_file import CsvFile, folded
from fedledger.tables.reading.table import (
    Table,
    TableSchema,
    agreed_table,
    identifiers_of,
    infer_schema,
    labelled_rows,
)
from fedledger.tables.trees.binning import FeatureBins

TRAIN, TEST = "train", "test"
PARTS = (TRAIN, TEST)


class OwnColumns(Document):
    """A site's part of the model, which never leaves it: its columns' names, and their bins or encoding."""

    table: TableSchema
    bins: list[FeatureBins] = []
    encoding: list[LinearFeature] = []


@dataclass(frozen=True)
class IdentifiedRows:
    """A table, and the identifier of each row."""

    table: Table
    identifiers: list[str]

    @classmethod
    def of(cls, file: CsvFile, schema: TableSchema, settings: TableSettings) -> Self:
        """Reads a file. At the label holder, rows without a label are left out."""
        table, identifiers = agreed_table(file, schema, settings), identifiers_of(file, settings.id)
        rows = labelled_rows(table, file.where)
        return cls(table.take(rows), [identifiers[row] for row in rows])


def read_parts(train: CsvFile, test: CsvFile | None, settings: TableSettings) -> dict[str, IdentifiedRows]:
    """Returns a site's training rows, and its test rows, which may be none."""
    label = settings.label if folded(settings.label or "") in train.cells else None
    schema = infer_schema([train], settings, label)
    if not schema.features and not label:
        raise BadInput(f"{train.where} has no column besides the identifier and those that are ignored")
    rows = IdentifiedRows.of(train, schema, settings)
    no_rows = IdentifiedRows(rows.table.take(labelled_rows(rows.table, train.where)[:0]), [])
    return {TRAIN: rows, TEST: IdentifiedRows.of(test, schema, settings) if test else no_rows}


@dataclass(frozen=True)
class SiteFolder:
    """The files in which a site keeps its part of one federation. Predictions need them, so they need a backup."""

    path: Path

    def keep(self, name: str, arrays: Weights) -> None:
        """Writes named arrays."""
        write_durably(self.path / f"{name}.safetensors", encode_weights(arrays))

    def kept(self, name: str) -> Weights:
        """Reads what `keep` wrote."""
        path = self.path / f"{name}.safetensors"
        if not path.is_file():
            raise BadInput(f"{path} is missing, and holds this site's part of the model; restore it from a backup")
        return decode_weights(path.read_bytes())

    def columns(self) -> OwnColumns:
        """Reads the site's columns, as the first round binned or encoded them."""
        return document_in(self.kept("columns"), "columns", OwnColumns)

    @cached_property
    def secret(self) -> bytes:
        """The root of the site's secrets that last for the whole federation."""
        path = self.path / "secret"
        if not path.is_file():
            write_durably(path, secrets.token_bytes(32))
        return path.read_bytes()


@dataclass
class Holdings:
    """One site's data and folder, and its ends of the agreed back end for products."""

    parts: dict[str, IdentifiedRows]
    folder: SiteFolder
    third_party: bool
    _aligned: dict[str, Table] = field(default_factory=dict)

    @property
    def schema(self) -> TableSchema:
        """The site's own columns."""
        return self.parts[TRAIN].table.schema

    def align(self, rows: dict[str, Array]) -> None:
        """Keeps, for each part, the rows that every site shares, in the common order."""
        self.folder.keep("rows", rows)
        self._aligned.clear()

    def aligned(self, part: str) -> Table:
        """Returns a part's shared rows."""
        if part not in self._aligned:
            self._aligned[part] = self.parts[part].table.take(self.folder.kept("rows")[part])
        return self._aligned[part]

    def salt(self, subject: str) -> bytes:
        """Returns the secret that opens this site's commitments on a subject."""
        return derive(self.folder.secret, "salt", subject)

    def commitment(self, subject: str, arrays: Weights) -> Array:
        """Returns a salted hash of something that stays at the site, for the record."""
        return salted_hash(self.salt(subject), arrays)

    def matrix_seed(self, holder: int) -> bytes:
        """Returns the seed that masks this site's matrix for one holder of vectors."""
        return derive(self.folder.secret, "matrix", holder)

    @cached_property
    def masked_matrices(self) -> MaskedMatrices:
        """The other sites' masked matrices, where there is a third party."""
        return MaskedMatrices(self.folder.path / "masked", self.aligned(TRAIN).rows)

    def vector_side(self, vectors: Array) -> VectorSide:
        """Hides this site's vectors."""
        if self.third_party:
            return MaskedVectors(vectors, self.masked_matrices)
        return EncryptedVectors(vectors, self._key_pair)

    def matrix_side(self, holder: int, offer: Weights) -> MatrixSide:
        """Takes another site's hidden vectors."""
        return MaskedAnswers(offer, self.matrix_seed(holder)) if self.third_party else EncryptedAnswers(offer)

    @cached_property
    def _key_pair(self) -> Any:
        return key_pair(self.folder.path / "key")


def salted_hash(salt: bytes, arrays: Weights) -> Array:
    """Returns a commitment to named arrays."""
    return bytes_array(hashlib.sha256(salt + digest_of(arrays)).digest())
