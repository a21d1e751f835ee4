"""Ways for an honest node to drop poisoned examples from its own data before it trains."""

from fedledger.config import Terms
from fedledger.learning.cleansing.bic import Bic
from fedledger.learning.cleansing.cleanser import Cleanser
from fedledger.learning.cleansing.de_pois import DePois

CLEANSERS: dict[str, type[Cleanser]] = {"de-pois": DePois, "bic": Bic}


def cleanser_of(terms: Terms) -> Cleanser | None:
    return terms.training.cleansing.build(CLEANSERS, "training.cleansing") if terms.training.cleansing else None
