"""What the report says about a federation's nodes and rounds."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

import numpy as np

from fedledger.auditor.explaining import explain
from fedledger.auditor.queries import Queries
from fedledger.auditor.report import charts
from fedledger.auditor.verdict import Verdict
from fedledger.contracts.archive import Archive
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import FULL_REPUTATION, Stage
from fedledger.layout import Array
from fedledger.model import decode_weights
from fedledger.record import Offence, Part
from fedledger.rows import Row
from fedledger.store import NotStored

# Past this many cells the map is a picture, and past this many items a list is cut short.
_MOST_CELLS = 4_000
_MOST_LISTED = 40
_RETURNED = (Stage.REJECTED, Stage.EXPIRED, Stage.UNDONE, Stage.READMITTED)


def contents(queries: Queries, verdict: Verdict) -> dict[str, Any]:
    target, trail, archive = queries.target, queries.trail, queries.archive
    rounds, nodes = queries.rounds(), queries.nodes()
    parts = _parts(trail, rounds)
    for row in rounds:
        row |= {"trail": trail.rounds[row["round"] - 1], "audit": _audited(row, verdict)}
        row |= {f"{kind}_words": spans(row[kind]) for kind in ("included", "excluded", "missing")}
    numbers, standing = (
        np.array([row["round"] for row in rounds]),
        np.array([not it["overturned"] for it in rounds], bool),
    )
    for row, node, own in zip(nodes, trail.nodes, parts, strict=True):
        for place, kind in enumerate(("included", "excluded", "missing"), 1):
            held = numbers[(own == place) & standing].tolist()
            row |= {kind: len(held), f"{kind}_words": spans(held)}
        row |= {"trail": node, "explanation": explain(trail, node) if node.penalties else []}
        row["trigger"] = _trigger(archive, row) if archive and target.reads_updates(trail) else None
    _mark_penalties(trail, rounds, parts)
    pairs = Counter(
        (it.node, it.other) for round in trail.line for it in round.evidence if it.test.offence is Offence.SYBIL
    )
    return {
        "trail": trail,
        "terms": archive.agreement.terms if archive else None,
        "budget": trail.federation.terms.epsilon / 1e6,
        "rounds": rounds,
        "nodes": nodes,
        "curves": _curves(trail, [row for row in rounds if not row["overturned"]]),
        "kinds": list(charts.COLOURS),
        "cells": parts.tolist() if parts.size <= _MOST_CELLS else None,
        "map": charts.attendance(parts) if parts.size > _MOST_CELLS else None,
        "likeness": charts.likeness(pairs) if pairs else None,
        "most_listed": _MOST_LISTED,
    }


def spans(numbers: list[int]) -> str:
    """As in `1 to 4, 7`."""
    runs = [[it for _, it in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_LISTED]]
    rest = sum(map(len, runs[_MOST_LISTED:]))
    return ", ".join(words) + f" and {rest} more" * bool(rest) or "none"


def _audited(row: Row, verdict: Verdict) -> str:
    if verdict.fault and verdict.fault.round == row["round"]:
        return f"No: the check {verdict.fault.check} failed"
    if row["overturned"]:
        return "Overturned, and no part of the model"
    if row["round"] > verdict.last_round:
        return "Not checked"
    return "Yes, as far as it could be checked" if verdict.skipped else "Yes: it replays bit for bit"


def _parts(trail: Trail, rounds: list[Row]) -> Array:
    parts = np.zeros((len(trail.nodes), len(rounds)), np.int8)
    for column, row in enumerate(rounds):
        for place, kind in enumerate(("included", "excluded", "missing"), 1):
            parts[[node for node in row[kind] if node < len(parts)], column] = place
    return parts


def _mark_penalties(trail: Trail, rounds: list[Row], parts: Array) -> None:
    """From a penalty's round until the node's next turn."""
    numbers = np.array([row["round"] for row in rounds])
    for node in trail.nodes:
        for penalty in node.penalties:
            back = next((it for it in node.selections if it > penalty.round), np.inf)
            parts[node.index, (penalty.round <= numbers) & (numbers < back)] = len(charts.COLOURS) - 1


def _trigger(archive: Archive, node: Row) -> dict[str, Any] | None:
    """Under central privacy a picture made from one node's updates would lie outside epsilon."""
    if archive.agreement.mechanism or all(it["offence"] != Offence.BACKDOOR for it in node["penalties"]):
        return None
    try:
        found = decode_weights(archive.trigger(node["index"]))
    except NotStored:
        return None
    return {"picture": charts.trigger(found), "target": int(found["target"][0])}


def _curves(trail: Trail, rounds: list[Row]) -> dict[str, str]:
    numbers, series = [row["round"] for row in rounds], defaultdict[str, dict[int, float]](dict)
    for row in rounds:
        for name, value in list(row["metrics"].items())[:6]:
            if value is not None:
                series[f"Test {name}"][row["round"]] = value
        if row["epsilon"] is not None:
            series["Epsilon spent"][row["round"]] = row["epsilon"]
    lines = {title: {title: (list(own), list(own.values()))} for title, own in series.items()}
    if rounds:
        held = [it.round for node in trail.nodes for it in node.penalties if it.stage not in _RETURNED]
        ether = trail.federation.terms.stake / 1e18
        lines["Reputation"] = {name: (numbers, values) for name, values in _reputations(trail).items()}
        lines["Stake in escrow or forfeited, in ether"] = {
            "": (numbers, [ether * sum(it <= at for it in held) for at in numbers])
        }
        lines["Gas, in thousands"] = {"": (numbers, [row["gas"] / 1000 for row in rounds])}
    return {title: charts.curves(own) for title, own in lines.items()}


def _reputations(trail: Trail) -> dict[str, list[float]]:
    """After each standing round. The chain keeps only the latest, so this follows the contract's rule again."""
    now, history = np.full(len(trail.nodes), FULL_REPUTATION // 2), []
    shown = [node.index for node in trail.nodes if node.penalties][:6]
    for round in trail.rounds:
        included, excluded = round.nodes(Part.INCLUDED), round.nodes(Part.EXCLUDED)
        now[included] += (FULL_REPUTATION - now[included]) // 8
        now[excluded] -= now[excluded] // 8
        if round.outcome and not round.void:
            history.append([np.median(now), now.min(), *now[shown]])
    names = ["median", "lowest", *(f"node {node}" for node in shown)]
    return dict(zip(names, (np.array(history).T / FULL_REPUTATION).tolist(), strict=True))
