"""Targeted attacks on the digits, each against a control."""

from support.lab import cell
from support.projects import DIGITS, project

FROZEN_FEATURES = """
images = nn.functional.interpolate(images.view(-1, 1, 8, 8), scale_factor=4).flatten(1)
def model():
    frozen = nn.Linear(1024, 64).requires_grad_(False)
    return nn.Sequential(frozen, nn.LayerNorm(64, elementwise_affine=False), nn.Linear(64, 10))
"""


def success(folder, attack, rounds, hostile=1):
    return cell(folder, "mean", attack, rounds=rounds, hostile=hostile)[0]


def test_the_attacker_who_raises_its_scale_plants_what_one_who_does_not_cannot(tmp_path):
    assert success(tmp_path, "pixel", 6).attack_success < 0.3
    assert success(tmp_path, "rising-scale", 6).attack_success > 0.7


def test_constrain_and_scale_at_full_strength_plants_more_under_the_same_bound(tmp_path):
    usual, full = (
        success(tmp_path, f'{{ use = "constrain-and-scale", multiple = 1.9, steps = {steps}, start = 4 }}', 8, 2)
        for steps in (0, 50)
    )
    assert full.attack_success > usual.attack_success + 0.1


def test_feature_collision_moves_its_chosen_inputs_and_unedited_copies_do_not(tmp_path):
    project(tmp_path, "", DIGITS, FROZEN_FEATURES)
    edited, unedited = (
        cell(
            tmp_path, "mean", f'{{ use = "feature-collision", bound = {bound}, start = 4 }}', 9, 4, 'task = "task.py"'
        )[0]
        for bound in (0.3, 0.001)
    )
    assert unedited.attack_success == 0
    assert edited.attack_success > 0.5
