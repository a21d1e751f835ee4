"""What each algorithm over rows provides, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from fedledger.config.schema import Terms
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.messages import document_in
from fedledger.tables.pooling import Answer, PooledSum
from fedledger.tables.reading.table import Table, TableSchema
from fedledger.tables.target import LabelTarget

# A model is named arrays. These two hold JSON: the agreed columns, and what the first round found out about them.
SCHEMA = "schema"
DESCRIPTION = "description"

# Gives a model's margins, for each output and row of one table.
Scorer = Callable[[Weights], Array]


def schema_of(model: Weights) -> TableSchema:
    """Returns the agreed columns."""
    return document_in(model, SCHEMA, TableSchema)


class RowMethod(ABC):
    """An algorithm that needs only sums over the rows."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @abstractmethod
    def next_model(self, pooled: PooledSum, model: Weights) -> Weights:
        """Runs one round. The result depends on nothing but the model and the sums."""

    @abstractmethod
    def answers(self, table: Table, model: Weights, secret: bytes) -> Mapping[str, Answer]:
        """Returns the questions that a site answers in the round after `model`. `secret` is its own for that round."""

    @abstractmethod
    def model_file(self, model: Weights) -> bytes:
        """Returns a trained model as the file that users take away."""


class RowPredictor(RowMethod):
    """An algorithm over rows whose model predicts the label."""

    @abstractmethod
    def target(self, model: Weights) -> LabelTarget:
        """Returns what a trained model predicts."""

    @abstractmethod
    def scorer(self, table: Table, model: Weights) -> Scorer:
        """Prepares a table for a trained model and its successors. A regression's margins are in the label's units."""
