"""Divides the columns of data/credit-default.csv between a bank and a partner, and keeps every fifth row for testing.

Each has some clients whom the other lacks, and its own order of rows.
"""

import csv
import random
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCE = FOLDER / "data" / "credit-default.csv"
BANK = ["LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE", "default"]


def write(name: str, columns: list[str], rows: list[dict[str, str]]) -> None:
    """Writes some columns of some rows as `name`.csv."""
    with (FOLDER / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


if not SOURCE.is_file():
    raise SystemExit(f"{SOURCE} is missing; README.md says what it holds")
with SOURCE.open(newline="", encoding="utf-8-sig") as source:
    clients = list(csv.DictReader(source))
training = [client for number, client in enumerate(clients, 1) if number % 5]
for site, own in (("bank", ["ID", *BANK]), ("partner", [column for column in clients[0] if column not in BANK])):
    write(site, own, random.Random(site).sample(training, len(training) * 19 // 20))
    write(f"{site}-test", own, clients[4::5])
