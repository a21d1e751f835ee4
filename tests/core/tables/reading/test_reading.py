"""CSV files as people save them."""

import numpy as np
import pytest

from fedledger.config.tables import TableSettings
from fedledger.errors import BadInput
from fedledger.tables.reading.csv_file import read_csv
from fedledger.tables.reading.table import agreed_table, identifiers_of, infer_schema

CLEAN = "id,income,city,late\n1,1234.5,Zürich,0\n2,,Bern,1\n3,-20,,1\n"
SETTINGS = TableSettings(label="late")


def file_of(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "site.csv"
    path.write_bytes(text.encode(encoding))
    return read_csv(path, "site 'north'")


def values_of(tmp_path, text, encoding="utf-8", settings=SETTINGS):
    schema = infer_schema([file_of(tmp_path, CLEAN)], settings, "late")
    table = agreed_table(file_of(tmp_path, text, encoding), schema, settings)
    income, city = table.features
    return np.nan_to_num(income, nan=-1).tolist(), city.coded_as(["Bern", "Zürich"]).tolist(), table.label.tolist()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN, "cp1252"),
        (CLEAN.replace("\n", "\r\n").rstrip(), "utf-8"),
        (CLEAN.replace(",", "\t"), "utf-8"),
        (CLEAN.replace(",", " , "), "utf-8"),
        (CLEAN.replace(",", ";").replace("1234.5", "1.234,5"), "utf-8"),
        (CLEAN.replace("1234.5", '"1,234.50"').replace("-20", "\N{MINUS SIGN}20"), "utf-8"),
        (CLEAN.replace(",,Bern", ",N/A,BERN").replace(",,1", ",?,1"), "utf-8"),
        ("Loans of 2024,,,\n\n" + CLEAN.replace("\n2", "\n,,,\n\n2"), "utf-8"),
        (CLEAN.replace("id,", "remarks,"), "utf-8"),
        (CLEAN + "Total,1214.5,,2\n", "utf-8"),
        ("sep=,\n" + CLEAN, "utf-8"),
        (CLEAN.replace("\n", ",\n"), "utf-8"),
        (",LATE,City,Income\n0,0,Zürich,1234.5\n1,1,Bern,\n2,1,,-20\n", "utf-8"),
    ],
)
def test_a_file_reads_as_the_clean_one_does(tmp_path, text, encoding):
    assert values_of(tmp_path, text, encoding) == ([1234.5, -1, -20], [1, 0, -1], [0, 1, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("income", "incme"), "has no column 'income'; did you mean incme"),
        (CLEAN.replace("-20", "unknown"), "row 4, column 'income': 'unknown' is not a plain number"),
        (CLEAN.replace("-20", "$20"), r"row 4, column 'income': '\$20' is not a plain number"),
        (CLEAN.replace("-20", "inf"), "row 4, column 'income': 'inf' is not under"),
        (CLEAN.replace(",", ";").replace("1234.5", "1.234"), "'1.234' may have a decimal mark or a thousands"),
        (CLEAN.replace("Zürich", "8000").replace("Bern", "3000"), "has numbers in the column 'city'"),
        (CLEAN.replace("id,", "City,"), "has two columns named 'city'"),
        (CLEAN + "Total,1214.5\n", "row 5: it has 2 cells, and the header has 4"),
        (CLEAN.partition("\n")[0], "has no rows"),
        ("", "has no header"),
        ("PK\3\4\0\0\0", "is not a text file"),
    ],
)
def test_an_unusable_file_is_refused_with_its_site_and_the_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=f"site 'north'.*{message}"):
        values_of(tmp_path, text)


def test_a_mistyped_cell_does_not_turn_numbers_into_categories(tmp_path):
    schema = infer_schema([file_of(tmp_path, CLEAN + "4,7,Bern,0\n5,12x,Bern,0\n")], SETTINGS, "late")
    assert not schema.features[0].categorical


@pytest.mark.parametrize(("holders", "features"), [(1, ["income", "city"]), (2, ["income", "city", "age"])])
def test_a_column_is_one_files_own_or_else_every_files(tmp_path, holders, features):
    texts = [CLEAN] * (3 - holders) + [CLEAN.replace("id,", "age,")] * holders
    schema = infer_schema([file_of(tmp_path, text) for text in texts], SETTINGS, "late")
    assert [feature.name for feature in schema.features] == features


def test_codes_can_be_declared_as_categories(tmp_path):
    settings = TableSettings(label="late", categories=["Income"])
    file = file_of(tmp_path, "income,late\n7,0\n7.0,1\n8,1\n")
    column = agreed_table(file, infer_schema([file], settings, "late"), settings).features[0]
    assert column.codes.tolist() == [0, 0, 1]


def test_identifiers_match_however_a_spreadsheet_wrote_them(tmp_path):
    assert identifiers_of(file_of(tmp_path, "ID,x\n007,1\n8.0,1\nAb-9,1\n"), "id") == ["7", "8", "ab-9"]


@pytest.mark.parametrize(
    ("second", "message"),
    [("1", "repeats the identifier of row 2"), ("", "is no identifier"), ("1.2E+15", "was rounded")],
)
def test_an_identifier_that_cannot_be_matched_is_refused(tmp_path, second, message):
    with pytest.raises(BadInput, match=f"row 3, column 'id': .* {message}"):
        identifiers_of(file_of(tmp_path, f"id,x\n1,5\n{second},6\n"), "id")
