"""Deals the clients of data/credit-default.csv out to three banks by age, and keeps every fifth for testing."""

import csv
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCE = FOLDER / "data" / "credit-default.csv"


def owner_of(number: int, client: dict[str, str]) -> str:
    """The name of the file that a client goes to."""
    if number % 5 == 0:
        return "test"
    if int(client["AGE"]) < 30:
        return "north"
    return "south" if int(client["AGE"]) < 40 else "west"


if not SOURCE.is_file():
    raise SystemExit(f"{SOURCE} is missing; README.md says what it holds")
with SOURCE.open(newline="", encoding="utf-8-sig") as source:
    clients = list(csv.DictReader(source))
for name in ("north", "south", "west", "test"):
    with (FOLDER / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(clients[0]))
        writer.writeheader()
        writer.writerows(client for number, client in enumerate(clients, 1) if owner_of(number, client) == name)
