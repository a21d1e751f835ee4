"""A score rests on the updates alone: not on the machine's trouble, its precision, or the aggregator's word."""

from dataclasses import replace

import pytest
import torch

from fedledger.errors import Unreachable
from fedledger.protocol.round_record import ScreenScores

from support.projects import DIGITS, VALIDATION
from support.screening import Rounds

IMAGES = """
images = images.view(-1, 1, 8, 8)

def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
"""
# `errors` holds one entry for each coming call: None, or what it raises.
FAILS_ON_CUE = """
errors, calls = [], []

def forward(model, batch):
    calls.append(None)
    error = errors.pop(0) if errors else None
    if error:
        raise error
    return model(batch[0]), batch[1]
"""
SCREENS = ["poisoning", "backdoor", "validation-accuracy", "loss-monitor", "deepsight"]
TROUBLES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes"),
    RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
]


def judged_once(tmp_path, screen, *task, config=""):
    """A round that has been judged once, so that judging it again prepares nothing."""
    config = f'nodes = 4\naggregation.screens = ["{screen}"]\n{config}'
    rounds = Rounds(tmp_path, config, DIGITS, VALIDATION, IMAGES, *task)
    view = rounds.view()
    return rounds, view, rounds.step.judge(view, {})


def calls_of(rounds, view):
    rounds.task.module.calls.clear()
    rounds.step.judge(view, {})
    return len(rounds.task.module.calls)


@pytest.mark.parametrize("screen", SCREENS)
def test_running_out_of_memory_at_any_point_gives_no_measurement(tmp_path, screen):
    rounds, view, _ = judged_once(tmp_path, screen, FAILS_ON_CUE)
    calls = calls_of(rounds, view)
    for place, trouble in zip((0, calls // 2, calls - 1), TROUBLES, strict=True):
        rounds.task.module.errors[:] = [None] * place + [trouble]
        with pytest.raises(Unreachable, match="this machine could not run the model"):
            rounds.step.judge(view, {})


@pytest.mark.parametrize("screen", SCREENS)
def test_an_unknown_trouble_changes_nothing_if_it_passes_and_is_raised_if_it_lasts(tmp_path, screen):
    rounds, view, screening = judged_once(tmp_path, screen, FAILS_ON_CUE)
    sound = [None] * (calls_of(rounds, view) - 1)
    rounds.task.module.errors[:] = [*sound, RuntimeError("error 719")]
    assert rounds.step.judge(view, {}).measurements == screening.measurements
    rounds.task.module.errors[:] = [*sound, *[ValueError("error 719")] * 100]
    with pytest.raises(Unreachable):
        rounds.step.judge(view, {})


def test_a_model_that_fails_on_one_update_does_not_switch_the_screens_off(tmp_path):
    checks = """
    def forward(model, batch):
        outputs = model(batch[0])
        assert outputs.abs().max() < 1e6
        return outputs, batch[1]
    """
    rounds = Rounds(tmp_path, "nodes = 4", DIGITS, VALIDATION, IMAGES, checks, scales={2: 1e12}).play(1)
    assert rounds.left_out == {2: [1]}
    assert [rounds.measurements[0][name].abstained for name in ("poisoning", "backdoor")] == [None, None]


LOWERINGS = {
    "autocast": """
    def forward(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(batch[0]), batch[1]
    """,
    "a cast": "def forward(model, batch): return model(batch[0].div(3).bfloat16().float() * 3).half(), batch[1]",
    "a 16-bit model": """
    wide_model = model

    def model():
        return wide_model().bfloat16()
    """,
    # TF32 needs a card, so this rounds as it would while the switch is on.
    "TF32": """
    def forward(model, batch):
        outputs = model(batch[0])
        if torch.backends.cudnn.conv.fp32_precision == "tf32" or torch.backends.cuda.matmul.fp32_precision == "tf32":
            outputs = outputs + (torch.round(outputs * 64) / 64 - outputs).detach()
        return outputs, batch[1]
    """,
}


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_screens_compute_in_float32_whatever_the_task_asks_for(tmp_path, tf32, lowering):
    _, view, expected = judged_once(tmp_path / "plain", "loss-monitor")
    lowered, _, _ = judged_once(tmp_path / "lowered", "loss-monitor", LOWERINGS[lowering])
    with torch.autocast("cpu", torch.bfloat16, enabled=lowering == "autocast"):
        found = lowered.step.judge(replace(view, validation=lowered.validation), {})
    assert len(expected.findings) >= 2
    for name, loss in expected.findings.items():
        assert found.findings[name] == pytest.approx(loss, rel=3e-7)
    assert torch.get_float32_matmul_precision() == "high"
    assert torch.backends.cudnn.allow_tf32


def test_the_servers_own_training_ignores_mixed_precision(tmp_path):
    changes = []
    for name, config in (("plain", ""), ("mixed", "training.mixed_precision = true")):
        rounds, view, _ = judged_once(tmp_path / name, "poisoning", config=config)
        changes.append(
            rounds.validation.train_on_validation(rounds.layout, view.model, rounds.validation.dataset, 1, 0)
        )
    assert changes[0].any()
    assert (changes[0] == changes[1]).all()


@pytest.mark.parametrize("screen", ["free-riding", "sybil", *SCREENS])
def test_an_auditor_takes_no_abstention_on_the_aggregators_word(tmp_path, screen):
    rounds, view, screening = judged_once(tmp_path, screen)
    assert rounds.replay(view, screening) == screening.measurements
    claim = ScreenScores(abstained="the model raised RuntimeError on stamped inputs")
    assert rounds.replay(view, screening, **{screen: claim})[screen].abstained is None


def test_an_auditor_finds_for_itself_that_a_model_refuses_stamped_inputs(tmp_path):
    refuses = """
    def forward(model, batch):
        if (batch[0] * 16 % 1).any():
            raise ValueError("a pixel is not one of the 17 shades")
        return model(batch[0]), batch[1]
    """
    rounds, view, screening = judged_once(tmp_path, "backdoor", refuses)
    assert "raises an error on inputs with a pattern" in screening.measurements["backdoor"].abstained
    assert rounds.replay(view, screening, backdoor=ScreenScores()) == screening.measurements


def test_leaving_scores_out_does_not_make_a_trigger_a_feature_of_the_task(tmp_path):
    rounds, view, screening = judged_once(tmp_path, "backdoor")
    only_the_guilty = screening.measurements["backdoor"].model_copy(update={"scores": {2: 9_000}})
    screen = rounds.step.defence.screens["backdoor"]
    assert screen.caveat(only_the_guilty, view.policy) is None
    assert [found.node for found in screen.evidence(only_the_guilty, view.policy)] == [2]
