"""Linear and logistic regression by columns, solved in one round from the columns' sums of products.

Each pair of sites works out its cross products by a secret product, so no site sends a residual or a score of any
training row. For regression the result is exact ridge regression. For classes it has the direction that minimises the
second-order logistic loss of Hardy et al. (2017), scaled as linear discriminant analysis does to give probabilities.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import combinations

import numpy as np

from fedledger.algorithms.algorithm import SiteContext
from fedledger.config.schema import Terms
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.column_answers import column_answers
from fedledger.tables.columns.alignment import align, holder_in
from fedledger.tables.columns.holdings import TEST, TRAIN, Holdings, OwnColumns, SiteFolder
from fedledger.tables.columns.method import (
    METRICS,
    ColumnMethod,
    JointDescription,
    ReportedMetrics,
    Step,
    matrix_steps,
    number_in,
    prepare_product,
)
from fedledger.tables.columns.product import DenseMatrix, RowGroups, VectorSide
from fedledger.tables.conversation import Conversation
from fedledger.tables.fixed_point import dot, natural_log, rounded, solve
from fedledger.tables.linear.design import DesignMatrix, find_encoding, require_solvable
from fedledger.tables.messages import array_in, document_array, document_in
from fedledger.tables.metrics import metrics_of
from fedledger.tables.peers import Post
from fedledger.tables.pooling import local_sum
from fedledger.tables.reading.table import Table
from fedledger.tables.rows.method import DESCRIPTION
from fedledger.tables.target import LabelTarget, find_target

_BITS = 14
# With fewer rows than columns, the cross products could be solved for the other site's cells.
_ROWS_A_COLUMN = 5


class JointWidths(JointDescription):
    """The encoded columns of each site. The weights have the intercept, and then each site's columns in order."""

    widths: dict[int, int]

    def weights_of(self, site: int, weights: Array) -> Array:
        """Returns a site's weights after an intercept, which only the label holder has."""
        first = 1 + sum(width for other, width in self.widths.items() if other < site)
        intercept = weights[:, :1] * (1.0 if site == self.alignment.holder else 0.0)
        return np.concatenate([intercept, weights[:, first : first + self.widths[site]]], axis=1)


class _SiteWidth(Document):
    width: int
    target: LabelTarget | None


class RegressionByColumns(ColumnMethod):
    """The model is the description and the weights. The columns' names, means and spreads stay at their sites."""

    def next_model(self, conversation: Conversation, model: Weights, round: int) -> Weights:
        """Gathers the sums of products of all columns and the label, and solves for the weights."""
        alignment = align(conversation, self.terms)
        replies = conversation.ask("encode", conversation.sites, {})
        told = {site: document_in(reply, "width", _SiteWidth) for site, reply in replies.items()}
        holder, target = alignment.holder, told[alignment.holder].target
        if target is None or any(own.width < 0 for own in told.values()):
            raise Malformed("a site has described its columns wrongly")
        described = JointWidths(alignment=alignment, target=target, widths={site: told[site].width for site in told})
        features = sum(described.widths.values())
        require_solvable(features)
        if alignment.rows < _ROWS_A_COLUMN * (features + len(target.classes)):
            raise BadInput(
                f"only {alignment.rows} rows are shared, and under {_ROWS_A_COLUMN} for each of the {features} encoded "
                "columns their products could give cells away; ignore some columns"
            )
        # Each site's block of columns. The label holder's ends with the label's, which come last in the whole matrix.
        starts = np.cumsum([0, *described.widths.values()])
        places = {site: np.arange(starts[at], starts[at + 1]) for at, site in enumerate(described.widths)}
        places[holder] = np.concatenate([places[holder], features + np.arange(len(target.classes) or 1)])
        size = features + (len(target.classes) or 1)
        sums, products = np.zeros(size), np.zeros((size, size))
        for site, own in places.items():
            sums[own] = array_in(replies[site], "sums", np.int64, len(own))
            products[np.ix_(own, own)] = array_in(replies[site], "products", np.int64, len(own), len(own))
        for first, second in combinations([site for site in (holder, *alignment.partners) if len(places[site])], 2):
            cross = self._cross(conversation, (first, second), alignment.rows, len(places[first]), len(places[second]))
            products[np.ix_(places[second], places[first])] = cross
            products[np.ix_(places[first], places[second])] = cross.T
        weights = _solved(sums / 2**_BITS, products / 4**_BITS, alignment.rows, target, self.terms.linear.l2)
        trained = {DESCRIPTION: document_array(described), "weights": weights}
        conversation.ask("score", alignment.partners, trained)
        reply = conversation.ask_one("test", holder, trained)
        return model | trained | {METRICS: document_array(document_in(reply, METRICS, ReportedMetrics))}

    def steps(self, holdings: Holdings, site: SiteContext) -> Mapping[str, Step]:
        """Gives the same steps to every site."""
        return _RegressionRound(self, holdings, site.index, self.terms).steps

    def described(self, model: Weights) -> JointWidths:
        """Reads it from the model."""
        return document_in(model, DESCRIPTION, JointWidths)

    def share(self, model: Weights, site: int, folder: SiteFolder, table: Table) -> Array:
        """The site's term of each margin."""
        weights = self.described(model).weights_of(site, array_in(model, "weights", np.float64, None, None))
        return DesignMatrix.of(folder.columns().encoding, table.features, table.rows).margins(weights)

    def margins(self, model: Weights, folder: SiteFolder, shares: Mapping[int, Array]) -> Array:
        """Adds the terms."""
        target = self.described(model).target
        margins: Array = np.sum([shares[site] for site in sorted(shares)], axis=0) * target.spread + target.mean
        return margins

    def _cross(
        self, conversation: Conversation, pair: tuple[int, int], rows: int, components: int, width: int
    ) -> Array:
        holder, peer = pair
        prepare_product(conversation, self.terms, pair, (1, rows, components), width)
        conversation.ask_one("offer", holder, {"peer": np.array([peer])})
        conversation.ask_one("answer", peer, {"holder": np.array([holder])})
        reply = conversation.ask_one("open", holder, {"peer": np.array([peer]), "width": np.array([width])})
        return array_in(reply, "products", np.int64, width, components)


class _RegressionRound:
    def __init__(self, method: RegressionByColumns, holdings: Holdings, site: int, terms: Terms) -> None:
        self._method = method
        self._holdings = holdings
        self._site = site
        self._terms = terms
        self.steps: dict[str, Step] = {"encode": self._encode, "offer": self._offer, "open": self._open}
        self.steps |= {"test": self._test} if holdings.schema.label else {"answer": self._answer, "score": self._score}
        self.steps |= matrix_steps(holdings, lambda: self._matrix)

    @cached_property
    def _own(self) -> OwnColumns:
        schema, alone = self._holdings.schema, local_sum([column_answers(self._holdings.aligned(TRAIN))])
        return OwnColumns(table=schema, encoding=find_encoding(alone, schema, self._terms.table.min_count))

    @cached_property
    def _target(self) -> LabelTarget | None:
        schema, alone = self._holdings.schema, local_sum([column_answers(self._holdings.aligned(TRAIN))])
        return find_target(alone, schema, self._terms.table) if schema.label else None

    @cached_property
    def _matrix(self) -> DenseMatrix:
        """The encoded columns in fixed point, then at the label holder the label, or an indicator of each class."""
        table, target = self._holdings.aligned(TRAIN), self._target
        columns = [DesignMatrix.of(self._own.encoding, table.features, table.rows).dense()[:, 1:]]
        if target and table.label is not None:
            goals = target.goals(table.label)
            columns += [1 - goals.T, goals.T] if len(target.classes) == 2 else [goals.T]
        return DenseMatrix(np.ascontiguousarray(rounded(np.concatenate(columns, axis=1), _BITS)))

    @cached_property
    def _all_rows(self) -> RowGroups:
        return RowGroups(np.zeros((1, self._matrix.shape[0]), np.int32), 1)

    @cached_property
    def _side(self) -> VectorSide:
        return self._holdings.vector_side(self._matrix.values[None])

    def _encode(self, request: Weights, post: Post) -> Weights:
        kept = {"columns": document_array(self._own)}
        self._holdings.folder.keep("columns", kept)
        told = _SiteWidth(width=sum(feature.width for feature in self._own.encoding), target=self._target)
        return {
            "width": document_array(told),
            "sums": self._matrix.values.sum(axis=0),
            "products": self._matrix.times(self._matrix.values[None], self._all_rows)[0],
            "commitment": self._holdings.commitment("columns", kept),
        }

    def _offer(self, request: Weights, post: Post) -> Weights:
        peer = number_in(request, "peer")
        post.send(peer, self._side.offer())
        self._side.announce(post, peer, self._all_rows)
        return {}

    def _answer(self, request: Weights, post: Post) -> Weights:
        holder = holder_in(request)
        self._holdings.matrix_side(holder, post.take(holder)).answer(post, holder, self._matrix, self._all_rows)
        return {}

    def _open(self, request: Weights, post: Post) -> Weights:
        return {
            "products": self._side.open(post, number_in(request, "peer"), self._all_rows, number_in(request, "width"))[
                0
            ]
        }

    def _score(self, request: Weights, post: Post) -> Weights:
        post.send(self._method.described(request).alignment.holder, {"share": self._test_share(request)})
        return {}

    def _test(self, request: Weights, post: Post) -> Weights:
        described, own = self._method.described(request), self._test_share(request)
        shares = {
            site: array_in(post.take(site), "share", np.float64, *own.shape) for site in described.alignment.partners
        }
        margins = self._method.margins(request, self._holdings.folder, shares | {self._site: own})
        label = self._holdings.aligned(TEST).label
        assert label is not None
        metrics = metrics_of(described.target, margins, described.target.encode_label(label))
        return {METRICS: document_array(ReportedMetrics(metrics=metrics))}

    def _test_share(self, trained: Weights) -> Array:
        return self._method.share(trained, self._site, self._holdings.folder, self._holdings.aligned(TEST))


def _solved(sums: Array, products: Array, rows: int, target: LabelTarget, l2: float) -> Array:
    """Returns the weights for each output, the intercept first. The label's columns are the last."""
    features = len(sums) - (len(target.classes) or 1)
    centred = products - np.outer(sums, sums) / rows
    scatter, with_label = centred[:features, :features] + l2 * np.eye(features), centred[:features, features:]
    means, label_sums = sums[:features] / rows, sums[features:]
    if not target.classes:
        slopes = solve(scatter, with_label)[:, 0]
        return np.array([[label_sums[0] / rows - dot(slopes, means), *slopes]])
    if (label_sums <= 0).any():
        raise Malformed("the label holder gives a class no rows")
    shifts = with_label / label_sums
    for shift, count in zip(shifts.T, label_sums, strict=True):
        scatter -= count * np.outer(shift, shift)
    weights = np.array(
        [
            [natural_log(count / rows) - dot(slopes, means + shift / 2), *slopes]
            for slopes, shift, count in zip(solve(scatter / rows, shifts).T, shifts.T, label_sums.tolist(), strict=True)
        ]
    )
    return weights[1:] - weights[:1] if len(weights) == 2 else weights
