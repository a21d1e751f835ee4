"""Simulated cheaters, and honest nodes that could be taken for them."""

from fedledger.lab.attacks import backdoors, free_riders, innocents, poisoning, sybils
from fedledger.lab.attacks.attack import Attack

ATTACKS: dict[str, type[Attack]] = {
    "none": innocents.Ordinary,
    "absent": innocents.Absent,
    "noisy-labels": innocents.NoisyLabels,
    "miscoded": innocents.Miscoded,
    "twins": innocents.Twins,
    "label-flip": poisoning.LabelFlip,
    "targeted-flip": poisoning.TargetedFlip,
    "sign-flip": poisoning.SignFlip,
    "alie": poisoning.Alie,
    "ipm": poisoning.Ipm,
    "min-max": poisoning.MinMax,
    "min-sum": poisoning.MinSum,
    "fang": poisoning.Fang,
    "pixel": backdoors.Pixel,
    "blended": backdoors.Blended,
    "distributed": backdoors.Distributed,
    "clean-label": backdoors.CleanLabel,
    "semantic": backdoors.Semantic,
    "edge-case": backdoors.EdgeCase,
    "replacement": backdoors.Replacement,
    "constrain-and-scale": backdoors.ConstrainAndScale,
    "neurotoxin": backdoors.Neurotoxin,
    "camouflaged": backdoors.Camouflaged,
    "plain-rider": free_riders.PlainRider,
    "random-rider": free_riders.RandomRider,
    "disguised-rider": free_riders.DisguisedRider,
    "delta-rider": free_riders.DeltaRider,
    "tiny-sample": free_riders.TinySample,
    "clones": sybils.Clones,
    "reshuffled": sybils.Reshuffled,
    "disjoint-parts": sybils.DisjointParts,
    "framing": sybils.Framing,
}
