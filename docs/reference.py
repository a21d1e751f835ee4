"""Writes `reference.md` from the code. A test fails if that file is out of date."""

import inspect
import json
import re
from pathlib import Path
from typing import get_args

import typer

from fedledger import auditor, lab
from fedledger.config.methods import Method, Section
from fedledger.config.schema import ConfigFile
from fedledger.lab.attacks.attack import Attack
from fedledger.lab.catalogue import catalogue
from fedledger.lab.grid.plan import Grid
from fedledger.scripts.main import app

ROOT = Path(__file__).parents[1]
_FUNCTION = re.compile(r"((?: *///.*\n)*) *function (\w+)\(([^)]*)\)([^{;]*)\{")


def commands(group, path):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, [*path, name])
            continue
        words = []
        for it in command.params:
            word = it.opts[0] if it.opts[0].startswith("-") else (it.metavar or it.name).upper()
            words.append(word if it.required else f"[{word}]")
        yield f"| `{' '.join([*path, name])}` | `{' '.join(words)}` | {command.help} |"


def keys(section, prefix="", shown=()):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        tables = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, Section) and kind is not Method]
        if name in shown:
            continue
        if tables:
            yield from keys(tables[0], f"{prefix}{name}.")
        else:
            default = "required" if field.is_required() else value(field.default)
            yield f"| `{prefix}{name}` | {default} | {field.description} |"


def value(default):
    return "" if default is None else f"`{json.dumps(default, default=lambda it: str(getattr(it, 'use', 'default')))}`"


def methods():
    for row in catalogue():
        shared = Attack.model_fields if row["kind"] == "attack" else ()
        settings = (f"`{name}` {value(it)}".strip() for name, it in row["settings"].items() if name not in shared)
        yield f"| {row['kind']} | `{row['name']}` | {', '.join(settings)} | {row['about']} |"


def functions():
    exported = [(package, getattr(package, name)) for package in (lab, auditor) for name in package.__all__]
    for package, function in exported:
        if not inspect.isfunction(function):
            continue
        signature = inspect.signature(function)
        plain = [it.replace(annotation=it.empty) for it in signature.parameters.values() if it.name != "progress"]
        module = package.__name__
        yield f"`{module}.{function.__name__}{signature.replace(parameters=plain, return_annotation=signature.empty)}`"
        yield f"\n{' '.join(inspect.getdoc(function).split())}\n"


def contract_functions():
    for source in sorted((ROOT / "contracts/solidity").rglob("*.sol")):
        for comment, name, parameters, modifiers in _FUNCTION.findall(source.read_text("utf-8")):
            if "external" in modifiers or "public" in modifiers:
                notice = " ".join(comment.replace("///", "").partition("@notice")[2].partition("@")[0].split())
                names = ", ".join(it.split()[-1] for it in parameters.split(",") if it.strip())
                marks = " ".join(it for it in modifiers.split() if it in ("view", "payable") or it.startswith("only"))
                yield f"| `{name}({names})` | {source.stem} | {marks} | {notice} |"


def page():
    lines = [
        "# Reference\n",
        "`python docs/reference.py` writes this page from the code.\n",
        "## Config\n",
        "[The task and the config](configuration.md) explains the keys of `federation.toml`.\n",
        "| Key | Default | Takes |\n|---|---|---|",
        *keys(ConfigFile),
        "\n[A grid](lab.md) adds these.\n",
        "| Key | Default | Takes |\n|---|---|---|",
        *keys(Grid, shown=ConfigFile.model_fields),
        "\n## Methods\n",
        "`fedledger lab list` prints these. [Methods](methods.md) compares the defences.\n",
        "| Kind | Name | Settings | Does |\n|---|---|---|---|",
        *methods(),
        "",
        "## Commands\n",
        "`--help` on a command describes its options.\n",
        "| Command | Takes | Does |\n|---|---|---|",
        *commands(typer.main.get_command(app), []),
        "\n## Python\n",
        "Each also takes `progress`, a function of a label, the steps done and their total.\n",
        *functions(),
        "## Contracts\n",
        "All but the referee's are called at the federation's one address. The ABI is in `contracts/artifacts`.\n",
        "| Function | File | Marks | Notice |\n|---|---|---|---|",
        *contract_functions(),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(page(), "utf-8")
