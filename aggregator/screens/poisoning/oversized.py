"""Updates that are far longer than the others, and how they are judged where there is no validation set.

Length alone is no harm: a site with more records takes more steps. But each update points the way that lowers its own
site's loss, so one that points against the other sites' updates raises their losses.
"""

from statistics import median_low

import numpy as np

from fedledger.aggregator.view import RoundView, generator
from fedledger.kernels.clipping import length, median_squared_norm, squared_norms
from fedledger.protocol.round_record import ONE, fixed
from fedledger.protocol.update import Updates

# Multiples of the median length: twice where the default rule clips, and more than any number of records explains.
_OVERSIZED = 6
_ABSURD = 1000
_SAMPLED_COORDINATES = 2**15
_LENGTH = "length of node "
_AGREEMENT = "agreement of node "
_USUAL_AGREEMENT = "usual agreement"


def lengths(updates: Updates) -> dict[int, float]:
    """The oversized updates' nodes, each with its length as a multiple of the median."""
    norms = squared_norms(updates)
    usual = median_squared_norm(norms)
    by_node = zip(updates.nodes, norms, strict=True)
    return {node: length(norm) / length(usual) for node, norm in by_node if norm > _OVERSIZED**2 * usual}


def figures(lengths: dict[int, float]) -> dict[str, int]:
    """The lengths as a measurement holds them."""
    return {f"{_LENGTH}{node}": fixed(min(multiple, _ABSURD)) for node, multiple in lengths.items()}


def agreements(view: RoundView, lengths: dict[int, float]) -> dict[str, int]:
    """Measures how far each oversized node, and the median other node, points with the rest.

    A figure is the cosine, over all of a node's turns, between its updates and the sum of the other ordinary ones.
    """
    updates, size = view.updates, view.updates.layout.parameter_size
    if size <= _SAMPLED_COORDINATES:
        places = np.arange(size)
    else:
        places = np.sort(generator(view.seed, "coordinates").randint(size, size=_SAMPLED_COORDINATES))
    samples = updates.at(places)
    ordinary = np.array([node not in lengths for node in updates.nodes])
    total, cosines = samples[ordinary].sum(0), {}
    for node, sample, counted in zip(updates.nodes, samples, ordinary, strict=True):
        others = total - sample if counted else total
        products = np.array([sample @ others, np.linalg.norm(sample) * np.linalg.norm(others)])
        products = products + view.state.get(f"{node}/products", 0)
        view.state[f"{node}/products"] = products
        cosines[node] = fixed(products[0] / products[1]) if products[1] else 0
    usual = median_low(cosine for node, cosine in cosines.items() if node not in lengths)
    return {f"{_AGREEMENT}{node}": cosines[node] for node in lengths} | {_USUAL_AGREEMENT: usual}


def length_of(node: int, figures: dict[str, int]) -> str | None:
    """An oversized update's length, in words."""
    figure = figures.get(f"{_LENGTH}{node}")
    if figure is None:
        return None
    multiple = f"over {_ABSURD:,}" if figure >= _ABSURD * ONE else f"{figure / ONE:.0f}"
    return f"{multiple} times as long as the median update"


def reasons(figures: dict[str, int]) -> dict[int, str]:
    """The nodes that are left out on these figures, each with a sentence for its site.

    If the ordinary updates do not agree with each other, pointing against them shows nothing.
    """
    found = {}
    remedy = "check the units and scale of the site's inputs and targets"
    for node in (int(name.removeprefix(_LENGTH)) for name in figures if name.startswith(_LENGTH)):
        agreement = figures.get(f"{_AGREEMENT}{node}", 0)
        if figures[f"{_LENGTH}{node}"] >= _ABSURD * ONE:
            found[node] = f"Its update is {length_of(node, figures)}, and would drown the others; {remedy}."
        elif agreement < 0 < figures.get(_USUAL_AGREEMENT, 0):
            found[node] = (
                f"Its update is {length_of(node, figures)} and undoes the other sites' training, with a cosine of "
                f"{agreement / ONE:.2f} to theirs where the limit is 0; {remedy}, and its labels."
            )
    return found
