"""Tables as an algorithm of the round loop: every round is a conversation with all the sites."""

import logging
from collections import Counter
from pathlib import Path

from fedledger.algorithms.algorithm import DefenceNeeds, ExchangeAlgorithm, SiteContext, StartingPoint
from fedledger.config.schema import Config, Terms
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.channel import RecordedChannel
from fedledger.protocol.layout import ANY_ARRAYS, Weights
from fedledger.protocol.round_context import RoundContext
from fedledger.tables.columns.masked_product import mediate
from fedledger.tables.columns.method import METRICS, ReportedMetrics, require_every_site
from fedledger.tables.conversation import (
    Conversation,
    LiveConversation,
    ReplayedConversation,
    StepUnanswered,
    chain_ends,
)
from fedledger.tables.messages import LARGEST_MESSAGE, document_array, document_in
from fedledger.tables.methods import method_for
from fedledger.tables.metrics import metrics_of
from fedledger.tables.party import TableParty
from fedledger.tables.project import TableProject
from fedledger.tables.rows.method import DESCRIPTION, SCHEMA, RowMethod, RowPredictor, Scorer, schema_of
from fedledger.tables.rows.site import require_cohort

log = logging.getLogger(__name__)

# The channel waits a sixth of the deadline for a reply, so a silent site is given the whole deadline.
_TRIES_A_STEP = 6


class TableAlgorithm(ExchangeAlgorithm[TableProject]):
    """Boosted trees, linear models and statistics, by rows or by columns."""

    def load(self, config: Config) -> TableProject:
        """Reads no file yet."""
        return TableProject(config)

    def starting_point(self, project: TableProject, defence: DefenceNeeds) -> StartingPoint:
        """The starting model names the agreed columns, and nothing else."""
        return StartingPoint(ANY_ARRAYS, {SCHEMA: document_array(project.checked_schema())})

    def check_site(self, project: TableProject, index: int, data: Path | None) -> None:
        """Reads the site's file."""
        project.check_site(index, data, None)

    def check_site_against(self, project: TableProject, index: int, data: Path | None, start: Weights) -> None:
        """Refuses a file whose columns are not the agreed ones."""
        project.check_site(index, data, schema_of(start))

    def evaluator(self, project: TableProject, frozen: Weights) -> "TableEvaluator":
        """Measures on the test file or, by columns, takes the label holder's word."""
        return TableEvaluator(project)

    def party(self, project: TableProject, site: SiteContext) -> TableParty:
        """Gives a view of the site's session, which the project keeps."""
        return TableParty(site, lambda: project.session(site))

    def exchange(self, context: RoundContext, channel: RecordedChannel) -> Weights:
        """Runs the round's steps. If a site is restarted they begin again, and lead to the same transcript."""
        mediator = mediate if context.agreement.terms.table.third_party else None
        failures = Counter[str]()
        while True:
            conversation = LiveConversation(context.members, channel.channel, context.number, mediator)
            try:
                _next_model(conversation, context)
                return conversation.transcript
            except StepUnanswered as interruption:
                failures[interruption.step] += 1
                if failures[interruption.step] == _TRIES_A_STEP:
                    raise
                log.warning("round %d: %s; beginning the round's steps again", context.number, interruption)

    def contributors(self, context: RoundContext, transcript: Weights, payloads: dict[int, bytes]) -> list[int]:
        """Every site must have committed to exactly its part of the transcript."""
        ends = chain_ends(transcript)
        for site in sorted(ends.keys() | context.members.keys()):
            if site not in ends or ends[site] != payloads.get(site):
                raise Malformed(f"the transcript is not what node {site} committed to")
        return sorted(ends)

    def replay(self, context: RoundContext, transcript: Weights) -> Weights:
        """Works out every request, sum, split and leaf again."""
        try:
            return _next_model(ReplayedConversation(context.members, transcript), context)
        except BadInput as error:
            raise Malformed(f"the transcript gives no model: {error}") from None

    def largest_message(self, agreement: Agreement) -> int:
        """The same for every table. Larger work is refused, or cut into steps."""
        return LARGEST_MESSAGE + 2**20

    def exported(self, terms: Terms, model: Weights) -> bytes | None:
        """By rows, a trained model as JSON. By columns no party holds the whole of it."""
        method = method_for(terms)
        return method.model_file(model) if DESCRIPTION in model and isinstance(method, RowMethod) else None


class TableEvaluator:
    """Gives each round's test metrics."""

    def __init__(self, project: TableProject) -> None:
        self._project = project
        self._method = method_for(project.config.terms)
        self._scorers: dict[bytes, Scorer] = {}

    def metrics(self, model: Weights) -> dict[str, float | None]:
        """Returns none for the starting model, which predicts nothing."""
        if METRICS in model:
            return document_in(model, METRICS, ReportedMetrics).metrics
        if DESCRIPTION not in model or not isinstance(self._method, RowPredictor):
            return {}
        test = self._project.test_table(schema_of(model))
        if test is None or test.label is None:
            return {}
        description, target = model[DESCRIPTION].tobytes(), self._method.target(model)
        if description not in self._scorers:
            self._scorers = {description: self._method.scorer(test, model)}
        return metrics_of(target, self._scorers[description](model), target.encode_label(test.label))


def _next_model(conversation: Conversation, context: RoundContext) -> Weights:
    method = method_for(context.agreement.terms)
    if isinstance(method, RowMethod):
        require_cohort(context)
        return conversation.run(lambda talk: method.next_model(talk.masked_sum, context.model))
    require_every_site(context)
    return conversation.run(lambda talk: method.next_model(talk, context.model, context.number))
