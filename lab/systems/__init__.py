"""Ways to learn or compute together other than by a federation's rounds, each run in memory beside a control."""

from fedledger.lab.systems import draw_and_discard, gossip, perturbation, random_mask, secure_jobs, transfer
from fedledger.lab.systems.system import System

SYSTEMS: dict[str, type[System]] = {
    "input-perturbation": perturbation.InputPerturbation,
    "output-perturbation": perturbation.OutputPerturbation,
    "objective-perturbation": perturbation.ObjectivePerturbation,
    "draw-and-discard": draw_and_discard.DrawAndDiscard,
    "fed-smp-random": random_mask.RandomMaskFedSmp,
    "gossip": gossip.Gossip,
    "transfer": transfer.FederatedTransfer,
    "secure-median": secure_jobs.SecureMedian,
    "secure-comparison": secure_jobs.SecureComparison,
}
