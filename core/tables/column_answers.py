"""The questions about single columns, which every algorithm asks before it learns."""

from functools import partial

from fedledger.tables.frequent_values import spell_categories
from fedledger.tables.moments import count_categories, count_rows, count_sizes, sum_powers
from fedledger.tables.pooling import Answer
from fedledger.tables.prefix_search import KeyCounter
from fedledger.tables.reading.table import Table


def column_answers(table: Table) -> dict[str, Answer]:
    """Returns a site's answers by question. They keep its columns sorted, so drop them when they have served."""
    columns = table.columns
    return {
        "row-counts": partial(count_rows, table),
        "key-counts": KeyCounter(columns).count,
        "category-texts": partial(spell_categories, columns),
        "category-counts": partial(count_categories, columns),
        "sizes": partial(count_sizes, columns),
        "power-sums": partial(sum_powers, columns),
    }
