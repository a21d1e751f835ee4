"""The page for the auditor on the spot: suspect records beside ordinary ones. It stays at the site."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
import torch
from torch import Tensor

from fedledger.auditor.site_audit.contradictions import SHOWN
from fedledger.auditor.site_audit.examples import LabelledExamples
from fedledger.auditor.site_audit.findings import SiteFindings
from fedledger.auditor.site_audit.marks import SharedPattern
from fedledger.auditor.site_audit.record_tests import RecordResults
from fedledger.storage.atomic import write_durably

_MOST_CELLS = 64


@dataclass(frozen=True)
class _ShownRecord:
    """A record as a picture, or as cells of text with a flag for those that belong to a mark."""

    row: int
    picture: str | None
    cells: list[tuple[str, bool]]


@dataclass(frozen=True)
class _Comparison:
    title: str
    words: str
    groups: dict[str, list[_ShownRecord]]


def write_page(path: Path, title: str, findings: SiteFindings | None, results: list[RecordResults]) -> None:
    """Writes the page, which needs no network and runs no script. Only its owner can read the file."""
    comparisons = [comparison for result in results for comparison in _comparisons(result)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    page = environment.get_template("site_audit.html").render(title=title, findings=findings, comparisons=comparisons)
    write_durably(path, page.encode())


def contradiction_words(result: RecordResults) -> str | None:
    """What the search for contradictions found, in a sentence."""
    found = result.contradictions
    if found is None:
        return None
    if not found.share:
        return "No record follows a rule that the validation set contradicts"
    return (
        f"{found.share:.1%} of the records are of class {found.label}, where a model of the validation set expects "
        "another and a model of the site's other records expects that one"
    )


def _comparisons(result: RecordResults) -> list[_Comparison]:
    site, clean, comparisons = result.examples, result.clean, []
    for mark, finding in result.marks:
        others = torch.ones(len(site), dtype=torch.bool).index_fill(0, mark.carriers, False)
        groups = {
            "Records with the pattern": _shown(site[mark.carriers], mark),
            "The site's other records of that class": _shown(site[others & (site.labels == mark.label)]),
            "Validation examples of that class": _shown(clean[clean.labels == mark.label]),
        }
        if site.kind == "image":
            groups["Where the pattern lies"] = [
                _ShownRecord(-1, _picture(mark.masks[0].view(site.inputs.shape[1:])), [])
            ]
        comparisons.append(_Comparison(f"A pattern in class {mark.label}", finding.words, groups))
    found, words = result.contradictions, contradiction_words(result)
    if found and words:
        groups = {
            "The most suspect records": _shown(site[found.ranked]),
            "The site's least suspect records of that class": _shown(site[found.ranked[SHOWN:].flip(0)]),
            "Validation examples of that class": _shown(clean[clean.labels == found.label]),
        }
        comparisons.append(_Comparison(f"Do these belong in class {found.label}?", words, groups))
    return comparisons


def _shown(examples: LabelledExamples, mark: SharedPattern | None = None) -> list[_ShownRecord]:
    """The first few examples. With a mark, they are its first carriers."""
    shown = []
    for place in range(min(len(examples), SHOWN)):
        row, values = int(examples.rows[place]), examples.inputs[place]
        if examples.kind == "image":
            shown.append(_ShownRecord(row, _picture(values), []))
            continue
        flags = mark.masks[place].tolist() if mark else [False] * len(values)
        texts = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values.tolist()]
        shown.append(_ShownRecord(row, None, list(zip(texts, flags, strict=False))[:_MOST_CELLS]))
    return shown


def _picture(values: Tensor) -> str:
    """A PNG in base 64: three channels as colour, and any other number by their mean."""
    from matplotlib.image import imsave

    pixels = np.nan_to_num(values.float().numpy())
    if pixels.ndim == 3 and len(pixels) == 3:
        pixels = pixels.transpose(1, 2, 0)
    elif not (pixels.ndim == 3 and pixels.shape[-1] == 3):
        pixels = pixels.reshape(-1, *pixels.shape[-2:]).mean(0)
    scaled = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    file = io.BytesIO()
    imsave(file, np.ascontiguousarray(scaled), vmin=0, vmax=1, cmap="gray", format="png")
    return base64.b64encode(file.getvalue()).decode()
