"""What a federation has agreed to. The contract holds this document's hash."""

from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from fedledger.config.schema import Config, Terms
from fedledger.errors import BadInput
from fedledger.privacy.accounting import CentralDpMechanism, LocalDpBudget
from fedledger.protocol.document import Document, Hash, Hex
from fedledger.protocol.layout import Layout
from fedledger.protocol.round_record import Kernel, Offence
from fedledger.user_code.loading import code_hash

Built = TypeVar("Built")


class Policy(Document):
    """When a measurement is a strike, and how many strikes make a penalty. `docs/detection.md` has the why."""

    # Limits are in thousandths. Free-riding: the least gradient structure that passes.
    effort_below: int = 6_000
    # Sybils: the likeness from which a pair may be a copy, and from which it may share data.
    clone_likeness_from: int = 700
    likeness_from: int = 640
    # Shared data: how much better a site may match its own past than the other site's.
    distinctness_to: int = 60
    # Backdoors: the trigger score that is a strike.
    trigger_from: int = 3_500
    free_riding_strikes: int = 4
    sybil_strikes: int = 3
    backdoor_strikes: int = 3

    def strikes(self, offence: Offence) -> int:
        """Returns how many strikes for an offence make a penalty."""
        needed = {Offence.FREE_RIDING: self.free_riding_strikes, Offence.SYBIL: self.sybil_strikes}
        return needed.get(offence, self.backdoor_strikes)


class Agreement(Document):
    """The terms, and the hashes of the code, validation set and starting model that go with them."""

    format: Literal[1] = 1
    # Agreements of version 1 do not name it.
    protocol: int = 1
    terms: Terms
    code: Hash
    validation: Hash
    # How the validation set's floats are rounded before they are hashed. Without it the hash is of every bit.
    validation_grid: Hex | None = None
    layout: Layout
    first_model_file: Hash
    frozen_file: Hash | None
    policy: Policy
    mechanism: CentralDpMechanism | None
    kernel: Kernel
    # Under `run` one user is every party, and the audit at the end leaves nothing to wait for.
    auditors_close_windows: bool

    @property
    def budget(self) -> CentralDpMechanism | LocalDpBudget | None:
        """The privacy budget, central or local, if there is one."""
        return self.mechanism or LocalDpBudget.for_terms(self.terms)

    @property
    def node_budget(self) -> LocalDpBudget | None:
        """The budget that each node keeps count of itself, under local privacy."""
        return LocalDpBudget.for_terms(self.terms)

    def require(self, config: Config) -> None:
        """Refuses a party's own config or code where it is not what was agreed."""
        # Both pass through JSON, where a TOML date in `params` becomes text.
        agreed, own = (Terms.decode(terms.encode()) for terms in (self.terms, config.terms))
        differing = [key for key in Terms.model_fields if getattr(agreed, key) != getattr(own, key)]
        if differing:
            raise BadInput(
                f"{config.path} differs from this federation's agreement in: {', '.join(differing)}; "
                "restore the agreed config, or change the agreement with `fedledger amend`"
            )
        if code_hash(config.code_files, self.protocol) != self.code:
            raise BadInput(
                f"{config.task}, or a file that it imports, is not the code this federation agreed on; "
                "restore it, or change the agreement with `fedledger amend`"
            )


class PerAgreement(Generic[Built]):
    """Something that is built from the agreement, and built again for a round that has another one."""

    def __init__(self, agreement_at: Callable[[int], Agreement], build: Callable[[Agreement], Built]) -> None:
        self._agreement_at = agreement_at
        self._build = build
        self._last: tuple[Agreement, Built] | None = None

    def at(self, round: int) -> Built:
        """Returns what is built from a round's agreement. Only the last one is kept, since it may hold a data set."""
        return self.under(self._agreement_at(round))

    def under(self, agreement: Agreement) -> Built:
        """Returns what is built from this agreement."""
        last = self._last
        if last is None or not (last[0] is agreement or last[0] == agreement):
            last = self._last = agreement, self._build(agreement)
        return last[1]
