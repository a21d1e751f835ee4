"""Rebuilds the committed artifacts: `python contracts/compile.py [--check]`, after `npm install` here."""

import json
import posixpath
import re
import sys
from pathlib import Path
from typing import Any

import solcx

HERE = Path(__file__).resolve().parent
# Each folder of sources, the contracts built from it, and where their artifacts go.
BUILDS = (
    (HERE / "solidity", ("Federation", "Poll", "Referee"), HERE / "artifacts"),
    (HERE.parent / "tests" / "support", ("Hostile",), HERE.parent / "tests" / "support"),
)
SETTINGS = {
    "evmVersion": "cancun",
    "viaIR": True,
    "optimizer": {"enabled": True, "runs": 300},
    # Without the metadata hash, a change to a comment leaves the bytecode as it is.
    "metadata": {"bytecodeHash": "none"},
}


def compile_contracts(names: tuple[str, ...], folder: Path) -> dict[str, dict[str, Any]]:
    sources: dict[str, dict[str, str]] = {}
    waiting = [f"{name}.sol" for name in names]
    while waiting:
        if (unit := waiting.pop()) not in sources:
            text = ((HERE / "node_modules" if unit.startswith("@") else folder) / unit).read_text("utf-8")
            sources[unit] = {"content": text}
            for path in re.findall(r'^import [^"]*"([^"]+)";', text, re.MULTILINE):
                relative = posixpath.normpath(posixpath.join(posixpath.dirname(unit), path))
                waiting.append(relative if path.startswith(".") else path)
    selection = {f"{name}.sol": {name: ["abi", "evm.bytecode.object"]} for name in names}
    output = solcx.compile_standard(
        {"language": "Solidity", "sources": sources, "settings": SETTINGS | {"outputSelection": selection}},
        solc_binary=HERE / "solcjs",
    )
    compiled = {name: output["contracts"][f"{name}.sol"][name] for name in names}
    return {
        name: {"abi": it["abi"], "bytecode": "0x" + it["evm"]["bytecode"]["object"]} for name, it in compiled.items()
    }


def main(check: bool) -> None:
    for sources, names, artifacts in BUILDS:
        for name, artifact in compile_contracts(names, sources).items():
            path, text = artifacts / f"{name}.json", json.dumps(artifact, indent=1) + "\n"
            if not check:
                path.write_text(text, "utf-8")
            elif path.read_text("utf-8") != text:
                sys.exit(f"{path.name} differs from its source; run python contracts/compile.py and commit it")


if __name__ == "__main__":
    main(check="--check" in sys.argv)
