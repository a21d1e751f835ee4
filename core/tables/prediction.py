"""Scores new rows with a federation's model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedledger.config.schema import Terms
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.document import Document, Hash, to_hex
from fedledger.protocol.layout import Array, Weights
from fedledger.protocol.model_file import decode_weights, encode_weights
from fedledger.tables.columns.holdings import SiteFolder
from fedledger.tables.columns.method import ColumnMethod
from fedledger.tables.messages import digest_of, document_array, document_in
from fedledger.tables.methods import method_for
from fedledger.tables.metrics import class_probabilities
from fedledger.tables.reading.csv_file import CsvFile, folded, read_csv
from fedledger.tables.reading.table import TableSchema, identifiers_of, typed_table
from fedledger.tables.rows.method import DESCRIPTION, RowPredictor, schema_of
from fedledger.tables.target import LabelTarget

_FILE = "the file to score"

# By column: any identifier, the prediction, and for classes the probability of each.
Predictions = dict[str, list[str | float | None]]


class ShareHeader(Document):
    """Whose share this is, of which model, and for which rows."""

    model: Hash
    site: int
    identifiers: list[str]


@dataclass(frozen=True)
class PredictionShare:
    """What one site's columns contribute to some rows' predictions, when the table is split by columns."""

    header: ShareHeader
    values: Array

    def encode(self) -> bytes:
        """Returns the file that a partner gives the label holder."""
        return encode_weights({"header": document_array(self.header), "values": self.values})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads what `encode` wrote."""
        try:
            arrays = decode_weights(path.read_bytes())
            return cls(document_in(arrays, "header", ShareHeader), arrays["values"])
        except (OSError, Malformed, KeyError) as error:
            raise BadInput(f"{path} is not a file that `fedledger predict --share` wrote: {error}") from None


def require_predictor(terms: Terms, model: Weights, task: Path | None = None) -> RowPredictor | ColumnMethod:
    """Returns the terms' algorithm, or raises `BadInput` if this model predicts nothing."""
    if not terms.on_tables:
        raise BadInput("this federation trains a task.py; get its model with `fedledger fetch`, and run it in PyTorch")
    method = method_for(terms, task)
    if not isinstance(method, RowPredictor | ColumnMethod):
        raise BadInput("this federation computes statistics, which predict nothing; they are in its model.json")
    if DESCRIPTION not in model:
        raise BadInput("no round has been finalised yet, so there is no model to score with")
    return method


def predict_rows(method: RowPredictor, model: Weights, path: Path) -> Predictions:
    """Scores every row of a file, which needs the model's features and may have other columns too."""
    file = read_csv(path, _FILE)
    table = typed_table(file, TableSchema(features=schema_of(model).features))
    return _identifier_column(file, method.terms) | _columns(method.target(model), method.scorer(table, model)(model))


def share_of(method: ColumnMethod, model: Weights, site: int, folder: Path, path: Path) -> PredictionShare:
    """Returns one site's share, from its own file and the folder in which it keeps its part of the model."""
    return _share(method, model, site, folder, read_csv(path, f"{_FILE} for site {method.terms.site_name(site)!r}"))


def predict_columns(
    method: ColumnMethod, model: Weights, folder: Path, path: Path, partners: Mapping[int, PredictionShare]
) -> Predictions:
    """Scores the label holder's file. A row that some partner lacks gets no prediction."""
    described, terms = method.described(model), method.terms
    for site in described.alignment.partners:
        if site not in partners:
            raise BadInput(
                f"a prediction needs every site, and the share of {terms.site_name(site)!r} is missing; that site "
                "writes it with --share, and the label holder names it with --with"
            )
        if partners[site].header.model != to_hex(digest_of(model)):
            raise BadInput(f"the share of {terms.site_name(site)!r} is of another model or round; have it made again")
    file, holder = read_csv(path, f"{_FILE} for the label holder"), described.alignment.holder
    shares = {**partners, holder: _share(method, model, holder, folder, file)}
    places = {site: {text: at for at, text in enumerate(share.header.identifiers)} for site, share in shares.items()}
    shared = [text for text in places[holder] if all(text in own for own in places.values())]
    if not shared:
        raise BadInput(f"no identifier of {file.where} is in every site's file")
    aligned = {site: share.values[..., [places[site][text] for text in shared]] for site, share in shares.items()}
    scored = _columns(described.target, method.margins(model, SiteFolder(folder), aligned))
    rows = {text: at for at, text in enumerate(shared)}
    return _identifier_column(file, terms) | {
        name: [values[rows[text]] if text in rows else None for text in places[holder]]
        for name, values in scored.items()
    }


def _share(method: ColumnMethod, model: Weights, site: int, folder: Path, file: CsvFile) -> PredictionShare:
    table = typed_table(file, TableSchema(features=SiteFolder(folder).columns().table.features))
    identifiers = identifiers_of(file, method.terms.table.id)
    header = ShareHeader(model=to_hex(digest_of(model)), site=site, identifiers=identifiers)
    return PredictionShare(header, method.share(model, site, SiteFolder(folder), table))


def _identifier_column(file: CsvFile, terms: Terms) -> Predictions:
    column = folded(terms.table.id)
    return {file.names[column]: file.cells[column].to_pylist()} if column in file.cells else {}


def _columns(target: LabelTarget, margins: Array) -> Predictions:
    if not target.classes:
        return {"prediction": margins[0].tolist()}
    shares = class_probabilities(margins)
    likeliest = np.array(target.class_values)[shares.argmax(axis=0)].tolist()
    return {"prediction": likeliest} | {
        f"probability_{name}": row.tolist() for name, row in zip(target.classes, shares, strict=True)
    }
