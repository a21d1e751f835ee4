"""`leakage.toml`, and one trial for each defence in it. A `federation.toml` serves as it is."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedledger.config.compatibility import Guarantee
from fedledger.config.loading import check_settings, read_settings
from fedledger.config.methods import Method, NamedMethod, Section
from fedledger.config.schema import Privacy, Terms
from fedledger.lab.datasets.experiment import Experiment
from fedledger.lab.leakage import PRIVACY_ATTACKS
from fedledger.privacy.leakage_defences import protections_of
from fedledger.protocol.document import Document, sha256

_DEFAULT_ATTACKS = ("inverting-gradients", "loss-threshold", "white-box", "property")
_DEFAULT_DEFENCES = ("noise", "clip", "compress")


class DefenceSpec(Section):
    """One defence to try: some protections, and perhaps differential privacy or secure aggregation."""

    protections: list[NamedMethod] = Field(default=[], description="list names from `fedledger lab list`")
    privacy: Privacy | None = Field(default=None, description='use a table, as { mode = "local", epsilon = 8.0 }')
    hiding: Literal["masking", "homomorphic"] | None = Field(default=None, description='use "masking" or "homomorphic"')

    def __str__(self) -> str:
        parts = [str(protection) for protection in self.protections]
        guarantee = Guarantee.of(self.privacy)
        if guarantee:
            parts.append(f"{guarantee.label} epsilon={guarantee.epsilon:g}")
        parts += self.model_dump(include={"hiding"}, exclude_none=True).values()
        return " + ".join(parts) or "none"


def _as_table(value: Any) -> Any:
    if isinstance(value, dict) and "use" not in value:
        return value
    if value == "none":
        return {}
    return {"protections": value if isinstance(value, list) else [value]}


class LeakagePlan(Experiment):
    """The file that `lab leakage` reads."""

    attacks: list[NamedMethod] = Field(
        default=[Method(use=name) for name in _DEFAULT_ATTACKS],
        min_length=1,
        description="list names from `fedledger lab list`",
    )
    defences: list[Annotated[DefenceSpec, BeforeValidator(_as_table)]] = Field(
        default=[DefenceSpec(protections=[Method(use=name)]) for name in _DEFAULT_DEFENCES],
        description="list protections, lists of them, or { protections = [...], privacy = {...} }",
    )

    @model_validator(mode="after")
    def _two_parties(self) -> Self:
        if self.nodes < 2:
            raise ValueError("nodes: the lab needs a victim and another node; use 2 or more")
        return self


class Trial(Document):
    """One defence, with the project files that it is simulated on."""

    defence: str
    files: dict[str, str]
    code: str | None

    @property
    def name(self) -> str:
        """A hash of all that its results depend on."""
        return sha256(self.encode())[2:18]


def read_plan(path: Path) -> tuple[list[Trial], list[Method]]:
    """Returns a plan's trials and attacks.

    The undefended control comes first, and then the file's own privacy, hiding and protections, if it has any.
    """
    plan, trials = read_settings(path, LeakagePlan), []
    for method in plan.attacks:
        method.build(PRIVACY_ATTACKS, "attacks")
    hiding = plan.aggregation.model_dump(include={"hiding"})
    own = DefenceSpec(protections=plan.training.protections, privacy=plan.privacy, **hiding)
    for defence in (DefenceSpec(), own, *plan.defences):
        chosen = defence.model_dump(exclude_none=True)
        training = plan.training.model_dump(exclude_none=True) | {"protections": chosen["protections"]}
        aggregation = {"hiding": chosen["hiding"]} if "hiding" in chosen else None
        changes = {"training": training, "privacy": chosen.get("privacy"), "aggregation": aggregation}
        # Every node trains in every round.
        changes |= dict.fromkeys(("nodes_per_round", "quorum"))
        protections_of(check_settings({"nodes": 1, "rounds": 1, "training": training}, Terms, path.name))
        files = plan.project(path.parent, Method(use="iid"), changes)
        trials.append(Trial(defence=str(defence), files=files, code=plan.inputs_hash(path.parent)))
    return list({trial.name: trial for trial in trials}.values()), plan.attacks
