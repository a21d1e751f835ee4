"""Finds the label holder, and the rows that every site shares, by private set intersection.

The label holder intersects its identifiers with each partner's, and tells them which of their rows all sites share.
It learns each of those intersections, and a partner only the common one. Every site learns the others' row counts.
"""

import numpy as np

from fedledger.config.schema import Terms
from fedledger.crypto.psi import PsiKey, matches
from fedledger.crypto.seeds import derive
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.columns.holdings import PARTS, Holdings
from fedledger.tables.conversation import Conversation
from fedledger.tables.messages import array_in, bytes_array
from fedledger.tables.peers import Post


class Alignment(Document):
    """Who holds the label, who the partners are, and how many training and test rows they all share."""

    holder: int
    partners: list[int]
    rows: int
    test_rows: int


def align(conversation: Conversation, terms: Terms) -> Alignment:
    """The coordinator's half. Raises `BadInput` unless one site has the label and enough rows match."""
    roles = conversation.ask("role", conversation.sites, {})
    holder = only_holder([site for site, reply in roles.items() if array_in(reply, "label", np.bool_, 1)[0]], terms)
    partners = [site for site in conversation.sites if site != holder]
    request = {"holder": np.array([holder])}
    conversation.ask_one("blind", holder, {})
    conversation.ask("reblind", partners, request)
    rows, test_rows = array_in(conversation.ask_one("match", holder, {}), "counts", np.int64, 2).tolist()
    require_enough_shared(rows, terms)
    conversation.ask("align", partners, request)
    return Alignment(holder=holder, partners=partners, rows=rows, test_rows=test_rows)


def only_holder(holders: list[int], terms: Terms) -> int:
    """Returns the one site that has the label, or raises `BadInput`."""
    if len(holders) != 1:
        names = " and ".join(repr(terms.site_name(site)) for site in holders) or "none"
        raise BadInput(f"table.label: exactly one site must have the column {terms.table.label!r}, and {names} has it")
    return holders[0]


def require_enough_shared(rows: int, terms: Terms) -> None:
    """Refuses an intersection that is too small to learn from."""
    if rows < 2 * terms.table.min_count:
        raise BadInput(
            f"table.id: only {rows} values of the column {terms.table.id!r} are at every site; check that all sites "
            "write the same identifiers in the same way"
        )


class Aligner:
    """A site's half. Its keys last as long as the federation, so the steps give the same order if they are repeated."""

    def __init__(self, holdings: Holdings, others: list[int]) -> None:
        self._holdings = holdings
        self._others = others
        self._keys = {part: PsiKey(derive(holdings.folder.secret, "psi", part)) for part in PARTS}
        self._order: dict[str, Array] = {}
        self.steps = {"role": self._role}
        if holdings.schema.label:
            self.steps |= {"blind": self._blind, "match": self._match}
        else:
            self.steps |= {"reblind": self._reblind, "align": self._align}

    def _role(self, request: Weights, post: Post) -> Weights:
        return {"label": np.array([self._holdings.schema.label is not None])}

    def _blind(self, request: Weights, post: Post) -> Weights:
        points = self._own_points()
        for partner in self._others:
            post.send(partner, points)
        return {"commitment": self._holdings.commitment("identifiers", points)}

    def _reblind(self, request: Weights, post: Post) -> Weights:
        holder = holder_in(request)
        theirs, own = post.take(holder), self._own_points()
        twice = {f"twice/{part}": bytes_array(self._reblinded(theirs, part)) for part in PARTS}
        post.send(holder, own | twice)
        return {"commitment": self._holdings.commitment("identifiers", own)}

    def _match(self, request: Weights, post: Post) -> Weights:
        parcels = {partner: post.take(partner) for partner in self._others}
        places: dict[int, Weights] = {partner: {} for partner in parcels}
        rows = {}
        for part in PARTS:
            found = {
                partner: matches(
                    array_in(parcel, f"twice/{part}", np.uint8, None).tobytes(), self._reblinded(parcel, part)
                )
                for partner, parcel in parcels.items()
            }
            shared = sorted(set.intersection(*map(set, found.values())))
            rows[part] = self._order[part][shared]
            for partner in parcels:
                places[partner][part] = np.array([found[partner][place] for place in shared], np.int64)
        for partner, parcel in places.items():
            post.send(partner, parcel)
        self._holdings.align(rows)
        counts = np.array([len(rows[part]) for part in PARTS])
        return {"counts": counts, "commitment": self._holdings.commitment("rows", rows)}

    def _align(self, request: Weights, post: Post) -> Weights:
        places = post.take(holder_in(request))
        rows = {part: self._order[part][array_in(places, part, np.int64, None)] for part in PARTS}
        if any(len(np.unique(own)) < len(own) for own in rows.values()):
            raise Malformed("the label holder lists a row twice")
        self._holdings.align(rows)
        return {"commitment": self._holdings.commitment("rows", rows)}

    def _own_points(self) -> Weights:
        points = {}
        for part in PARTS:
            blinded, order = self._keys[part].blind(text.encode() for text in self._holdings.parts[part].identifiers)
            points[part], self._order[part] = bytes_array(blinded), np.array(order, np.int64)
        return points

    def _reblinded(self, parcel: Weights, part: str) -> bytes:
        return self._keys[part].reblind(array_in(parcel, part, np.uint8, None).tobytes())


def holder_in(request: Weights) -> int:
    """Returns the site that a request names as the holder of the label, or of the vectors."""
    return int(array_in(request, "holder", np.int64, 1)[0])
