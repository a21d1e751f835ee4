"""One party's own copies of the project, matched to the versions that the chain names, and its consent to them."""

import logging
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.config.schema import Config
from fedledger.contracts import amendments
from fedledger.contracts.indexer import AmendmentState
from fedledger.contracts.ledger import Ledger
from fedledger.errors import BadInput
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.amendment import forbidden_changes, only_adds_rounds
from fedledger.protocol.versions import PROTOCOL
from fedledger.user_code.versions import ProjectVersion, ProjectVersions

log = logging.getLogger(__name__)


class HeldProjects:
    """The copy that a party was started with, which is `own`, and the versions that it has kept in its `home`."""

    def __init__(self, ledger: Ledger, home: Path | None, own: Config | None) -> None:
        self._ledger = ledger
        self.own = own
        self._versions = ProjectVersions(home, ledger.federation.address, own)

    def keep(self, config: Config) -> None:
        """Keeps a copy of a project, as a version that this party trusts."""
        self._versions.keep(config)

    def keep_own(self) -> None:
        """Keeps the party's own copy if the chain names it, so that it may then be edited for an amendment."""
        if self.own and self.own_is_named:
            try:
                self._versions.keep(self.own, replace=False)
            except (BadInput, OSError) as error:
                log.warning("cannot keep this version of the project, so save a copy before you amend it: %s", error)

    @property
    def own_is_named(self) -> bool:
        """Whether the party's own copy is the founding version, or one that was ever proposed."""
        if self.own is None or self._ledger.federation.protocol != PROTOCOL:
            return False
        if self._ledger.ever_named(ProjectVersion.of(self.own)):
            return True
        # Its files may have been replaced by an amendment's since the config was read.
        replaced = self._ledger.proposals and self.own.path.is_file()
        return bool(replaced) and self._ledger.ever_named(ProjectVersion.of(Config.load(self.own.path)))

    def find(self, version: ProjectVersion) -> Config | None:
        """This version of the project, if the party holds it.

        Until an amendment is proposed that is the party's own copy, which the caller checks against the agreement.
        """
        return self.held(version) if self._ledger.proposals else self.own

    def held(self, version: ProjectVersion) -> Config | None:
        """A copy that is known to be this version, or None."""
        return self._versions.find(version)

    def for_agreement(self, agreement: Agreement) -> Config | None:
        """The version of the project that an agreement names, if the party holds it."""
        return self.find(ProjectVersion(agreement.terms.hash, agreement.code, agreement.terms.rounds))

    def version_of(self, amendment: AmendmentState) -> ProjectVersion:
        """The version under which rounds run after the proposal, or after the amendment in force."""
        return self._ledger.version() if amendment.is_extension else amendment.version

    def require_acceptable(self, amendment: AmendmentState, config: Config) -> None:
        """Refuses an amendment that is not allowed, or under which the contract would enforce other terms."""
        ledger, changes, terms = self._ledger, amendment.changes, config.terms
        if (changes.round_seconds, changes.nodes) != (terms.deadline_seconds, terms.nodes):
            raise BadInput(
                f"amendment {amendment.id} makes the contract enforce other terms than it states; decline it"
            )
        earlier = self.before(amendment)
        forbidden = list(forbidden_changes(earlier.terms, terms, bool(ledger.terms.epsilon))) if earlier else []
        if forbidden:
            raise BadInput(f"amendment {amendment.id} is not allowed, so decline it: {'; '.join(forbidden)}")

    def before(self, amendment: AmendmentState) -> Config | None:
        """The latest version before an amendment that the party holds."""
        ledger = self._ledger
        adopted_earlier = ledger.amendments.index(amendment) if amendment.adopted_at else len(ledger.amendments)
        held = (self.find(ledger.version(number)) for number in range(adopted_earlier, -1, -1))
        return next(filter(None, held), None)

    def accept_more_rounds(self, key: LocalAccount) -> None:
        """What starting a service consents to: an amendment that adds nothing but rounds to the terms last accepted."""
        ledger = self._ledger
        for amendment in (*ledger.amendments[-1:], ledger.proposal):
            unanswered = amendment and key.address not in {*amendment.accepted, *amendment.declined}
            if amendment and unanswered and self._only_adds_rounds(amendment, key.address):
                amendments.answer(ledger, key, amendment, accepts=True)
                log.info(
                    "accepted amendment %s, which only brings the rounds to %d", amendment.id, amendment.changes.rounds
                )

    def how_to_accept(self, amendment: AmendmentState) -> str:
        """What a party that has not accepted an amendment can do, in words."""
        return (
            "get its project files from the owner, read the difference with `fedledger amendment RUN CONFIG`, and "
            f"accept it with `fedledger accept RUN {amendment.id} CONFIG`"
        )

    def _only_adds_rounds(self, amendment: AmendmentState, address: str) -> bool:
        ledger = self._ledger
        numbers = [number for number, earlier in enumerate(ledger.amendments, 1) if address in earlier.accepted]
        last = max(numbers, default=0)
        accepted, wanted = ledger.version(last), self.version_of(amendment)
        before, after = self.find(accepted), self.find(wanted)
        if before is None or after is None or accepted.code != wanted.code:
            return False
        enforced = ledger.amendments[last - 1].changes if last else ledger.founding_terms
        changes = amendment.changes
        same_on_chain = all(
            getattr(changes, name) == getattr(enforced, name) for name in ("round_seconds", "nodes", "kernel")
        )
        validation = ledger.validation() if amendment.is_extension else changes.validation
        more_rounds = amendment.is_extension if wanted == accepted else only_adds_rounds(before.terms, after.terms)
        return same_on_chain and more_rounds and validation == ledger.validation(last)
