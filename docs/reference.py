"""Writes `reference.md` from the code. A test fails if that file is out of date."""

import inspect
import re
from pathlib import Path

import typer

from fedledger import auditor, lab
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


def functions():
    for function in (lab.run_federation, lab.run_grid, lab.run_leakage, lab.run_certified, auditor.verify):
        signature = inspect.signature(function)
        plain = [it.replace(annotation=it.empty) for it in signature.parameters.values() if it.name != "progress"]
        module = ".".join(function.__module__.split(".")[:2])
        yield f"`{module}.{function.__name__}{signature.replace(parameters=plain, return_annotation=signature.empty)}`"
        yield f"\n{' '.join(inspect.getdoc(function).split())}\n"


def contract_functions():
    for source in sorted((ROOT / "contracts/solidity").glob("*.sol")):
        for comment, name, parameters, modifiers in _FUNCTION.findall(source.read_text("utf-8")):
            if "external" in modifiers or "public" in modifiers:
                notice = " ".join(comment.replace("///", "").partition("@notice")[2].partition("@")[0].split())
                names = ", ".join(it.split()[-1] for it in parameters.split(",") if it.strip())
                marks = " ".join(it for it in modifiers.split() if it in ("view", "payable") or it.startswith("only"))
                yield f"| `{name}({names})` | {source.stem} | {marks} | {notice} |"


def page():
    lines = [
        "# Reference\n",
        "`python docs/reference.py` writes this page from the code. The config has [its own](configuration.md).\n",
        "## Commands\n",
        "`--help` on a command describes its options.\n",
        "| Command | Takes | Does |\n|---|---|---|",
        *commands(typer.main.get_command(app), []),
        "\n## Python\n",
        "Each also takes `progress`, a function of a label, the steps done and their total.\n",
        *functions(),
        "## Contracts\n",
        "All but the referee's are functions of one contract, `Federation`, whose ABI is in `contracts/artifacts`.\n",
        "| Function | File | Marks | Notice |\n|---|---|---|---|",
        *contract_functions(),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(page(), "utf-8")
