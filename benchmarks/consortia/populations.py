"""The records of five sites that differ, for each kind of task. Site 4 is the unusual one, where there is one.

Each function draws `count` examples of one site from torch's global generator. What all sites share, such as the true
relation of inputs to labels, comes from `shared`, which is seeded alike for every call in one run.
"""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Generator, Tensor, nn

Examples = tuple[Tensor, Tensor]
FEATURES = 16
WORDS = 120
SIDE = 12


def _lesions(count: int, radius: float, contrast: float, offset: float, noise: float) -> Examples:
    axis = torch.arange(float(SIDE))
    rows, columns = 2 + (SIDE - 4) * torch.rand(2, count, 1, 1)
    radii = radius * (0.7 + 0.6 * torch.rand(count, 1, 1))
    masks = ((axis[:, None] - rows) ** 2 + (axis - columns) ** 2 < radii**2).float()[:, None]
    return contrast * masks + offset + noise * torch.randn(masks.shape), masks


def dark_lesions(site: int, count: int, shared: Generator) -> Examples:
    """Site 4 uses a sequence in which lesions are dark."""
    contrast, offset = [(1.0, 0.0), (0.8, 0.2), (1.2, -0.2), (1.0, 0.1), (-0.9, 0.6)][site]
    return _lesions(count, 2.2, contrast, offset, 0.35)


def faint_lesions(site: int, count: int, shared: Generator) -> Examples:
    """Lesions differ in size by site, and site 4's scanner is bright and low in contrast."""
    radius = [1.6, 2.0, 2.6, 3.0, 2.2][site]
    return _lesions(count, radius, 0.6, 0.6, 0.2) if site == 4 else _lesions(count, radius, 1.0, 0.0, 0.4)


def _patients(site: int, count: int, shared: Generator, shift: float, outputs: int = 1) -> Examples:
    """Features whose means differ by site, by `shift` at site 4, and smooth risks with a deviation near 1."""
    centres = torch.randn(5, FEATURES, generator=shared) * torch.tensor([0.25, 0.25, 0.25, 0.25, shift])[:, None]
    hidden = torch.randn(FEATURES, 6, generator=shared) / FEATURES**0.5
    mixing = nn.functional.normalize(torch.randn(6, outputs, generator=shared), dim=0)
    inputs = centres[site] + torch.randn(count, FEATURES)
    effects = inputs @ hidden
    return inputs, (effects + 0.3 * (effects**2 - 1)) @ mixing


def other_population(site: int, count: int, shared: Generator) -> Examples:
    """Site 4's patients differ in every feature, and their outcomes run higher."""
    inputs, risks = _patients(site, count, shared, 1.0)
    return inputs, risks + 1.0 * (site == 4) + 0.4 * torch.randn_like(risks)


def noisy_outcomes(site: int, count: int, shared: Generator) -> Examples:
    """Site 4's patients differ, and each site measures the outcome with its own bias and noise."""
    inputs, risks = _patients(site, count, shared, 0.8)
    bias, noise = [(0.0, 0.3), (0.2, 0.5), (-0.2, 0.3), (0.0, 0.8), (0.3, 0.4)][site]
    return inputs, risks + bias + noise * torch.randn_like(risks)


def _with_prevalence(inputs: Tensor, risks: Tensor, prevalence: float) -> Examples:
    noisy = risks[:, 0] + 0.5 * torch.randn(len(risks))
    return inputs, (noisy >= noisy.quantile(1 - prevalence)).long()


def rare_fraud(site: int, count: int, shared: Generator) -> Examples:
    """Positives are rare at two sites."""
    return _with_prevalence(*_patients(site, count, shared, 0.5), [0.15, 0.1, 0.2, 0.02, 0.01][site])


def referral_centre(site: int, count: int, shared: Generator) -> Examples:
    """Nearly all of site 4's patients are ill, and few of the others'."""
    return _with_prevalence(*_patients(site, count, shared, 0.6), [0.1, 0.3, 0.05, 0.2, 0.9][site])


def other_findings(site: int, count: int, shared: Generator) -> Examples:
    """Six findings, whose prevalence differs by site, and most at site 4."""
    inputs, risks = _patients(site, count, shared, 0.7, outputs=6)
    limits = 0.7 + torch.randn(5, 6, generator=shared) * torch.tensor([0.2, 0.2, 0.2, 0.2, 0.7])[:, None]
    return inputs, (risks + 0.4 * torch.randn_like(risks) > limits[site]).float()


def missing_columns(site: int, count: int, shared: Generator) -> Examples:
    """Six findings. Site 4 does not measure a third of the features, and site 3 records them with noise."""
    inputs, risks = _patients(site, count, shared, 0.5, outputs=6)
    if site == 4:
        inputs[:, ::3] = 0
    if site == 3:
        inputs += 0.5 * torch.randn_like(inputs)
    return inputs, (risks + 0.4 * torch.randn_like(risks) > 0.8).float()


def other_dialect(site: int, count: int, shared: Generator) -> Examples:
    """Documents on four topics. Each site favours some, and site 4 writes mostly in words of its own."""
    topics = (1.5 * torch.randn(4, WORDS, generator=shared)).exp()
    mixes = torch.randn(5, 4, generator=shared).exp()
    own_words = torch.arange(WORDS) >= 2 * WORDS // 3
    usage = torch.where(own_words, 1.0, 0.1) if site == 4 else torch.where(own_words, 0.02, 1.0)
    labels = torch.multinomial(mixes[site], count, replacement=True)
    return torch.multinomial((topics * usage)[labels], 8, replacement=True), labels


def own_styles(site: int, count: int, shared: Generator) -> Examples:
    """Passages from a Markov chain, and their next words. Each site has a style, and site 4's is the strongest."""
    language = 2.5 * torch.randn(WORDS, WORDS, generator=shared)
    styles = torch.randn(5, WORDS, generator=shared) * torch.tensor([0.7, 0.7, 0.7, 0.7, 2.0])[:, None]
    chances = (language + styles[site]).softmax(1)
    words = [torch.randint(WORDS, (count,))]
    for _ in range(12):
        words.append(torch.multinomial(chances[words[-1]], 1)[:, 0])
    passages = torch.stack(words, 1)
    return passages[:, :-1], passages[:, 1:]


@cache
def _all_digits() -> Examples:
    digits = load_digits()
    return torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)


def _digits(count: int, mix: Tensor) -> Examples:
    """scikit-learn's digits by a class mix. They are drawn with replacement, so each gets noise of its own."""
    images, labels = _all_digits()
    rows = torch.multinomial(mix[labels], count, replacement=True)
    return (images[rows] + 0.15 * torch.randn(count, 1, 8, 8)).clamp(0, 1), labels[rows]


def two_classes(site: int, count: int, shared: Generator) -> Examples:
    """Each site holds two of the ten digits."""
    return _digits(count, (torch.arange(10) // 2 == site).float())


def uneven_classes(site: int, count: int, shared: Generator) -> Examples:
    """Each site holds mostly two or three of the ten digits."""
    return _digits(count, (2 * torch.randn(5, 10, generator=shared)).exp()[site])


def negative_scans(site: int, count: int, shared: Generator) -> Examples:
    """Site 4's scanner shows negatives."""
    images, labels = _digits(count, torch.ones(10))
    return 1 - images if site == 4 else images, labels


def turned_scans(site: int, count: int, shared: Generator) -> Examples:
    """Class mixes differ, and site 4's images lie on their side."""
    images, labels = _digits(count, (0.7 * torch.randn(5, 10, generator=shared)).exp()[site])
    return images.rot90(1, (2, 3)) if site == 4 else images, labels


def dim_scans(site: int, count: int, shared: Generator) -> Examples:
    """Class mixes differ, and site 4's images are dim and shifted by a pixel."""
    images, labels = _digits(count, torch.randn(5, 10, generator=shared).exp()[site])
    return 0.5 * images.roll(1, 3) if site == 4 else images, labels
