"""The table of features that go together, and the rule that only it and the factories ask which mode is on."""

import re

import pytest

from fedledger.config.compatibility import CONFLICTS, Feature, require_compatible
from fedledger.config.schema import Terms
from fedledger.errors import BadInput

from support.projects import ROOT

SOURCE_FOLDERS = ["aggregator", "auditor", "contracts", "core", "lab", "node", "scripts", "simulation"]
MODE_QUESTION = re.compile(
    r"(?<!fedledger)\.(hiding|mechanism|central|privacy|allowance)\b(?!: [a-z]+ [a-z])"
    r"|\b(NOISY_SUM|HIDDEN_SUM|SchemeKind)\b"
)
# The table, the factories, the schemes that they build, and the definition of the kernels.
MAY_ASK = (
    "core/config/compatibility.py",
    "core/privacy/accounting.py",
    "core/privacy/local_protection.py",
    "core/protocol/agreement.py",
    "core/protocol/round_record.py",
    "aggregator/schemes/",
    "node/secure_aggregation.py",
)
# Fields of the same name that are no mode of a federation: an export's sentence, and a lab plan's own table.
OTHER_FIELDS = re.compile(r"provenance\.privacy|Guarantee\.of\(self\.privacy\)|privacy=plan\.privacy")
MODES = {
    "plain": {},
    "central": {"privacy": {"mode": "central", "epsilon": 8.0}},
    "local": {"privacy": {"mode": "local", "epsilon": 8.0}},
    "masking": {"aggregation": {"hiding": "masking"}},
}


def terms_under(mode):
    return Terms.model_validate({"nodes": 5, "rounds": 2} | MODES[mode])


def test_only_the_table_and_the_factories_ask_which_mode_is_on():
    files = [path for folder in SOURCE_FOLDERS for kind in ("*.py", "*.html") for path in (ROOT / folder).rglob(kind)]
    asking = [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in files
        if not path.relative_to(ROOT).as_posix().startswith(MAY_ASK)
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
        if MODE_QUESTION.search(OTHER_FIELDS.sub("", line))
    ]
    assert len(files) > 100
    assert asking == []


@pytest.mark.parametrize("line", ["if terms.privacy:", "x = terms.aggregation.hiding", "kernel is Kernel.NOISY_SUM"])
def test_the_search_finds_such_a_question(line):
    assert MODE_QUESTION.search(line)


def test_every_feature_has_a_row():
    assert {conflict.feature for conflict in CONFLICTS} == set(Feature)


@pytest.mark.parametrize("feature", Feature)
def test_a_plain_federation_rules_nothing_out(feature):
    assert require_compatible(terms_under("plain"), feature) is None


@pytest.mark.parametrize(
    ("mode", "message"), [("central", "not proven for median"), ("masking", "cannot see hidden updates")]
)
def test_a_robust_rule_is_refused_with_the_reason_of_the_mode(mode, message):
    with pytest.raises(BadInput, match=message):
        require_compatible(terms_under(mode), Feature.ROBUST_RULE, "median")


@pytest.mark.parametrize(
    ("capability", "modes"),
    [
        ("hides_updates", {"masking"}),
        ("conceals_contributions", {"central"}),
        ("trains_privately", {"local"}),
        ("weighs_updates", {"plain", "local"}),
        ("adds_noise", {"central", "local"}),
        ("forbids_side_information", {"central", "local", "masking"}),
    ],
)
def test_each_capability_belongs_to_its_modes(capability, modes):
    assert {mode for mode in MODES if getattr(terms_under(mode).capabilities, capability)} == modes
