"""A split network (Vepakomma et al. 2018): an epoch a round, with embeddings and their gradients sealed between sites.

Gradients give the labels away (Li et al. 2022). So those that a partner gets are of labels that have been through
randomised response, once for the whole run, and are corrected to be right on average. Each site commits to what it
sends, as integers. An auditor checks that the agreed steps were taken, and cannot replay the training.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from fedledger.algorithms.algorithm import SiteContext
from fedledger.config.schema import Terms
from fedledger.crypto.csprng import Csprng
from fedledger.crypto.seeds import derive
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.column_answers import column_answers
from fedledger.tables.columns.alignment import align
from fedledger.tables.columns.holdings import TEST, TRAIN, Holdings, OwnColumns, SiteFolder, salted_hash
from fedledger.tables.columns.method import METRICS, ColumnMethod, JointDescription, ReportedMetrics, Step, number_in
from fedledger.tables.columns.network_parts import NetworkParts, evaluated, forward, inputs_of, restored, weights_of
from fedledger.tables.conversation import Conversation
from fedledger.tables.fixed_point import rounded
from fedledger.tables.linear.design import find_encoding
from fedledger.tables.messages import array_in, bytes_array, document_array, document_in
from fedledger.tables.metrics import metrics_of
from fedledger.tables.peers import Post
from fedledger.tables.pooling import local_sum
from fedledger.tables.reading.table import Table
from fedledger.tables.rows.method import DESCRIPTION
from fedledger.tables.target import LabelTarget, find_target
from fedledger.training.randomness import seed_for

_BITS = 20


class JointEmbeddings(JointDescription):
    """The width of each site's embedding."""

    widths: dict[int, int]


class _SiteEmbedding(Document):
    width: int
    target: LabelTarget | None


class SplitNetwork(ColumnMethod):
    """The model is the description, the last round's number, and each site's commitment to its weights after it."""

    def __init__(self, terms: Terms, task: Path | None) -> None:
        super().__init__(terms)
        self.parts = NetworkParts(terms, task)

    def require_sound(self) -> None:
        """Tries the task's networks."""
        self.parts.require_sound()

    def next_model(self, conversation: Conversation, model: Weights, round: int) -> Weights:
        """Takes the sites through one epoch."""
        introduction = {} if DESCRIPTION in model else {DESCRIPTION: document_array(self._introduce(conversation))}
        alignment = self.described(model | introduction).alignment
        conversation.ask("start", conversation.sites, introduction)
        for batch in range(batch_count(alignment.rows, self.terms)):
            conversation.ask("embed", alignment.partners, {"batch": np.array([batch])})
            conversation.ask_one("learn", alignment.holder, {"batch": np.array([batch])})
        replies = conversation.ask("finish", alignment.partners, {})
        replies |= conversation.ask("finish", [alignment.holder], {})
        trained = {
            "round": np.array([round]),
            "commitments": np.array([array_in(replies[site], "commitment", np.uint8, 32) for site in sorted(replies)]),
            METRICS: document_array(document_in(replies[alignment.holder], METRICS, ReportedMetrics)),
        }
        return model | introduction | trained

    def steps(self, holdings: Holdings, site: SiteContext) -> Mapping[str, Step]:
        """Gives the label holder's steps or a partner's."""
        role = (_TopEpoch if holdings.schema.label else _BottomEpoch)(self, holdings, site)
        return role.steps | ({} if DESCRIPTION in site.round.model else {"encode": role.encode})

    def described(self, model: Weights) -> JointEmbeddings:
        """Reads it from the model."""
        return document_in(model, DESCRIPTION, JointEmbeddings)

    def share(self, model: Weights, site: int, folder: SiteFolder, table: Table) -> Array:
        """The site's embeddings."""
        own = folder.columns()
        bottom = restored(self.parts.bottom(site, own), _kept_weights(model, site, folder), "bottom.")
        return evaluated(bottom, inputs_of(own, table))

    def margins(self, model: Weights, folder: SiteFolder, shares: Mapping[int, Array]) -> Array:
        """Runs the top network."""
        described = self.described(model)
        top = self.parts.top(sum(described.widths.values()), described.target.outputs)
        top = restored(top, _kept_weights(model, described.alignment.holder, folder), "top.")
        return _margins(top, shares, described.target)

    def _introduce(self, conversation: Conversation) -> JointEmbeddings:
        alignment = align(conversation, self.terms)
        replies = conversation.ask("encode", conversation.sites, {})
        told = {site: document_in(reply, "embedding", _SiteEmbedding) for site, reply in replies.items()}
        target = told[alignment.holder].target
        if target is None:
            raise Malformed("the label holder has not described the label")
        return JointEmbeddings(alignment=alignment, target=target, widths={site: told[site].width for site in told})


def batch_count(rows: int, terms: Terms) -> int:
    """Returns the batches of an epoch. They are of equal size, and of at least two rows."""
    return max(1, rows // terms.network.batch_size)


def batches_of(holdings: Holdings, terms: Terms, round: int) -> list[Array]:
    """Returns an epoch's batches of shared rows. They follow from the seed and the identifiers alone."""
    identifiers = np.array(holdings.parts[TRAIN].identifiers)[holdings.folder.kept("rows")[TRAIN]]
    draws = Csprng(derive(str(terms.seed).encode(), "batches", round)).words(len(identifiers))
    return np.array_split(np.argsort(identifiers)[np.argsort(draws)], batch_count(len(identifiers), terms))


def randomised_goals(goals: Array, noise: float, seed: bytes) -> Array:
    """Gives a share `noise` of the rows a random row's label, and rescales so that each is its own on average."""
    stream, rows = Csprng(seed), goals.shape[1]
    donors = np.where(stream.uniform(rows) < noise, (stream.uniform(rows) * rows).astype(np.int64), np.arange(rows))
    unbiased: Array = (goals[:, donors] - noise * goals.mean(axis=1, keepdims=True)) / (1 - noise)
    return unbiased


class _Epoch:
    """What both roles do: train a bottom network from where the last round left it, with a new Adam optimiser."""

    def __init__(self, method: SplitNetwork, holdings: Holdings, site: SiteContext) -> None:
        self.parts, self.terms, self.holdings, self.site = method.parts, method.terms, holdings, site
        self._next_batch = 0

    def encode(self, request: Weights, post: Post) -> Weights:
        schema, table = self.holdings.schema, self.holdings.aligned(TRAIN)
        alone = local_sum([column_answers(table)])
        own = OwnColumns(table=schema, encoding=find_encoding(alone, schema, self.terms.table.min_count))
        kept = {"columns": document_array(own)}
        self.holdings.folder.keep("columns", kept)
        width = len(evaluated(self.parts.bottom(self.site.index, own), inputs_of(own, table.take(np.arange(2)))))
        told = _SiteEmbedding(
            width=width, target=find_target(alone, schema, self.terms.table) if schema.label else None
        )
        return {"embedding": document_array(told), "commitment": self.holdings.commitment("columns", kept)}

    def prepare(self, request: Weights) -> Weights:
        """Loads the bottom network, and returns all of the site's weights."""
        model, folder = self.site.round.model, self.holdings.folder
        self.described = document_in(request | model, DESCRIPTION, JointEmbeddings)
        self.own = folder.columns()
        weights = _kept_weights(model, self.site.index, folder) if DESCRIPTION in model else {}
        self.bottom = restored(self.parts.bottom(self.site.index, self.own), weights, "bottom.").train()
        self.inputs = inputs_of(self.own, self.holdings.aligned(TRAIN))
        self.batches = batches_of(self.holdings, self.terms, self.site.round.number)
        return weights

    def optimiser_for(self, *modules: torch.nn.Module) -> torch.optim.Optimizer | None:
        parameters = [parameter for module in modules for parameter in module.parameters()]
        return torch.optim.Adam(parameters, self.terms.network.learning_rate) if parameters else None

    def rows_in(self, request: Weights) -> Array:
        """Returns the next batch, and seeds its dropout."""
        if number_in(request, "batch") != self._next_batch:
            raise Malformed("that is not the next batch")
        self._next_batch += 1
        torch.manual_seed(seed_for(self.terms.seed, self.site.index, self.site.round.number, self._next_batch))
        return self.batches[self._next_batch - 1]

    def committed(self, parcels: Weights) -> Weights:
        return {"commitment": self.holdings.commitment(f"batch/{self.site.round.number}/{self._next_batch}", parcels)}

    def test_embeddings(self) -> Array:
        return evaluated(self.bottom, inputs_of(self.own, self.holdings.aligned(TEST)))

    def keep(self, weights: Weights) -> Weights:
        name = f"network/{self.site.round.number}"
        self.holdings.folder.keep(name, weights | {"salt": bytes_array(self.holdings.salt(name))})
        return {"commitment": self.holdings.commitment(name, weights)}


class _BottomEpoch(_Epoch):
    _sent: torch.Tensor | None = None

    @property
    def steps(self) -> dict[str, Step]:
        return {"start": self._start, "embed": self._embed, "finish": self._finish}

    def _start(self, request: Weights, post: Post) -> Weights:
        self.prepare(request)
        self._optimiser = self.optimiser_for(self.bottom)
        return {}

    def _embed(self, request: Weights, post: Post) -> Weights:
        self._descend(post)
        self._sent = forward(self.bottom, self.inputs[self.rows_in(request)])
        parcel = {"embeddings": rounded(self._sent.detach().numpy(), _BITS)}
        post.send(self.described.alignment.holder, parcel)
        return self.committed(parcel)

    def _finish(self, request: Weights, post: Post) -> Weights:
        self._descend(post)
        post.send(self.described.alignment.holder, {"embeddings": self.test_embeddings()})
        return self.keep(weights_of(self.bottom, "bottom."))

    def _descend(self, post: Post) -> None:
        """Applies the gradients of the embeddings that were sent last."""
        if self._sent is None or self._optimiser is None:
            return
        gradients = array_in(post.take(self.described.alignment.holder), "gradients", np.int64, *self._sent.shape)
        self._optimiser.zero_grad()
        self._sent.backward(_from_fixed(gradients) / len(gradients))
        self._optimiser.step()


class _TopEpoch(_Epoch):
    @property
    def steps(self) -> dict[str, Step]:
        return {"start": self._start, "learn": self._learn, "finish": self._finish}

    def _start(self, request: Weights, post: Post) -> Weights:
        weights, label = self.prepare(request), self.holdings.aligned(TRAIN).label
        assert label is not None
        target = self.described.target
        self._top = restored(
            self.parts.top(sum(self.described.widths.values()), target.outputs), weights, "top."
        ).train()
        self._optimiser = self.optimiser_for(self.bottom, self._top)
        goals = target.goals(label)
        noisy = randomised_goals(goals, self.terms.network.label_noise, derive(self.holdings.folder.secret, "labels"))
        self._goals, self._noisy_goals = (torch.tensor(own.T, dtype=torch.float32) for own in (goals, noisy))
        return {}

    def _learn(self, request: Weights, post: Post) -> Weights:
        rows, described = self.rows_in(request), self.described
        theirs = {
            site: _from_fixed(array_in(post.take(site), "embeddings", np.int64, len(rows), described.widths[site]))
            for site in described.alignment.partners
        }
        embeddings = {site: own.requires_grad_() for site, own in theirs.items()}
        embeddings[self.site.index] = forward(self.bottom, self.inputs[rows])
        margins = forward(self._top, torch.cat([embeddings[site] for site in sorted(embeddings)], dim=1))
        fitted = margins.detach()
        if described.target.classes:
            fitted = fitted.sigmoid() if described.target.outputs == 1 else fitted.softmax(dim=1)
        gradients = torch.autograd.grad(margins, list(theirs.values()), fitted - self._noisy_goals[rows], True)
        sent = {str(site): rounded(own.numpy(), _BITS) for site, own in zip(theirs, gradients, strict=True)}
        for site in theirs:
            post.send(site, {"gradients": sent[str(site)]})
        if self._optimiser:
            self._optimiser.zero_grad()
            margins.backward((fitted - self._goals[rows]) / len(rows))
            self._optimiser.step()
        return self.committed(sent)

    def _finish(self, request: Weights, post: Post) -> Weights:
        described, test = self.described, self.holdings.aligned(TEST)
        assert test.label is not None
        shares = {
            site: array_in(post.take(site), "embeddings", np.float64, described.widths[site], test.rows)
            for site in described.alignment.partners
        }
        margins = _margins(self._top, shares | {self.site.index: self.test_embeddings()}, described.target)
        metrics = ReportedMetrics(
            metrics=metrics_of(described.target, margins, described.target.encode_label(test.label))
        )
        return self.keep(weights_of(self.bottom, "bottom.") | weights_of(self._top, "top.")) | {
            METRICS: document_array(metrics)
        }


def _from_fixed(values: Array) -> torch.Tensor:
    return torch.tensor(values / 2**_BITS, dtype=torch.float32)


def _margins(top: torch.nn.Module, shares: Mapping[int, Array], target: LabelTarget) -> Array:
    embeddings = torch.tensor(np.concatenate([shares[site] for site in sorted(shares)]).T, dtype=torch.float32)
    margins: Array = evaluated(top, embeddings) * target.spread + target.mean
    return margins


def _kept_weights(model: Weights, site: int, folder: SiteFolder) -> Weights:
    """Reads a site's weights for a model, and checks them against its commitment."""
    weights = folder.kept(f"network/{model['round'][0]}")
    if not np.array_equal(salted_hash(weights.pop("salt").tobytes(), weights), model["commitments"][site]):
        raise BadInput(f"{folder.path} does not hold this model's weights; restore it from a backup")
    return weights
