"""What each algorithm by columns provides, and the steps that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from fedledger.algorithms.algorithm import SiteContext
from fedledger.config.schema import Terms
from fedledger.errors import Malformed
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.protocol.round_context import RoundContext
from fedledger.tables.columns.alignment import Aligner, Alignment, holder_in
from fedledger.tables.columns.encrypted_product import require_sendable
from fedledger.tables.columns.holdings import Holdings, IdentifiedRows, SiteFolder
from fedledger.tables.columns.masked_product import masked_piece, matrix_pieces
from fedledger.tables.columns.product import Matrix
from fedledger.tables.conversation import Conversation
from fedledger.tables.messages import array_in
from fedledger.tables.party import StepHandler
from fedledger.tables.peers import PeerKeys, Post
from fedledger.tables.reading.table import Table
from fedledger.tables.rows.method import DESCRIPTION
from fedledger.tables.target import LabelTarget

# The array of a model that holds the label holder's test metrics, as JSON.
METRICS = "metrics"

Step = Callable[[Weights, Post], Weights]


class ReportedMetrics(Document):
    """The test metrics as the label holder gives them. Nobody else can check them."""

    metrics: dict[str, float | None]


class JointDescription(Document):
    """What every member knows of a table that is split by columns."""

    alignment: Alignment
    target: LabelTarget


class ColumnMethod(ABC):
    """An algorithm in which the sites send each other parcels, and each keeps a part of the model."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def require_sound(self) -> None:
        """Checks any code of the user's, before it is agreed on."""
        return None

    @abstractmethod
    def next_model(self, conversation: Conversation, model: Weights, round: int) -> Weights:
        """Runs one round. The result depends on nothing but the model and the recorded replies."""

    @abstractmethod
    def steps(self, holdings: Holdings, site: SiteContext) -> Mapping[str, Step]:
        """Returns a site's steps for one pass through a round."""

    @abstractmethod
    def described(self, model: Weights) -> JointDescription:
        """Returns a trained model's description."""

    @abstractmethod
    def share(self, model: Weights, site: int, folder: SiteFolder, table: Table) -> Array:
        """Returns what one site's columns contribute to the prediction of each row, in the last axis."""

    @abstractmethod
    def margins(self, model: Weights, folder: SiteFolder, shares: Mapping[int, Array]) -> Array:
        """Joins every site's shares of the same rows, at the label holder."""


def require_every_site(context: RoundContext) -> None:
    """Refuses a round that lacks a site, since its columns are part of the model."""
    if len(context.members) != context.agreement.terms.nodes:
        raise Malformed("a table that is split by columns needs every site in every round")


def prepare_product(
    conversation: Conversation, terms: Terms, pair: tuple[int, int], vectors: tuple[int, int, int], width: int
) -> None:
    """Readies a holder and its peer for products of vectors of this shape, and of a matrix of this width."""
    holder, peer = pair
    if not terms.table.third_party:
        require_sendable(*vectors)
        return
    for piece in range(len(matrix_pieces(vectors[1], width))):
        conversation.ask_one("send-matrix", peer, {"holder": np.array([holder]), "piece": np.array([piece])})
        conversation.ask_one("keep-matrix", holder, {"peer": np.array([peer]), "piece": np.array([piece])})


def matrix_steps(holdings: Holdings, matrix: Callable[[], Matrix]) -> dict[str, Step]:
    """Returns the sites' half of `prepare_product`."""

    def send(request: Weights, post: Post) -> Weights:
        holder = holder_in(request)
        post.send(holder, masked_piece(matrix(), holdings.matrix_seed(holder), number_in(request, "piece")))
        return {}

    def keep(request: Weights, post: Post) -> Weights:
        peer = number_in(request, "peer")
        holdings.masked_matrices.keep(peer, number_in(request, "piece"), post.take(peer))
        return {}

    return {"send-matrix": send, "keep-matrix": keep} if holdings.third_party else {}


def number_in(request: Weights, name: str) -> int:
    """Returns one of a request's whole numbers."""
    return int(array_in(request, name, np.int64, 1)[0])


class ColumnSite:
    """A site that holds some of the columns."""

    def __init__(self, parts: dict[str, IdentifiedRows], folder: Path, method: ColumnMethod) -> None:
        self.holdings = Holdings(parts, SiteFolder(folder), method.terms.table.third_party)
        self._method = method

    def begin(self, site: SiteContext, secret: bytes) -> StepHandler:
        """Takes the round's model from the chain. Rows are matched only until a round has been finalised."""
        require_every_site(site.round)
        self._method.terms = site.round.agreement.terms
        steps = dict(self._method.steps(self.holdings, site))
        if DESCRIPTION not in site.round.model:
            steps |= Aligner(self.holdings, sorted(site.round.members.keys() - {site.index})).steps

        def handle(question: str, request: Weights, keys: PeerKeys, post: Post) -> Weights:
            if question not in steps:
                raise Malformed("the agreed algorithm has no such step for this site in this round")
            return steps[question](request, post)

        return handle
