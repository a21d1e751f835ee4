"""Data sanitisation: an honest node drops poisoned examples from its own data before it trains."""

from fedledger.config.schema import Terms
from fedledger.training.data_sanitisation.bic import Bic
from fedledger.training.data_sanitisation.cleanser import Cleanser
from fedledger.training.data_sanitisation.de_pois import DePois

CLEANSERS: dict[str, type[Cleanser]] = {"de-pois": DePois, "bic": Bic}


def cleanser_of(terms: Terms) -> Cleanser | None:
    """Builds the method that `training.cleansing` names, if any."""
    return terms.training.cleansing.build(CLEANSERS, "training.cleansing") if terms.training.cleansing else None
