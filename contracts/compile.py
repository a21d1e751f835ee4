"""Rebuilds the committed artifacts: `python contracts/compile.py [--check]`, after `npm install` here."""

import json
import posixpath
import re
import sys
from pathlib import Path
from typing import Any

import solcx

HERE = Path(__file__).resolve().parent
# The contracts that run on a federation's storage, and whose functions and events all appear at its address.
MODULES = (
    "modules/Membership",
    "modules/Payouts",
    "modules/Penalties",
    "modules/Disputes",
    "modules/Amendments",
    "modules/SiteAudits",
)
# Each folder of sources, the contracts built from it, and where their artifacts go.
BUILDS = (
    (HERE / "solidity", ("Federation", *MODULES, "Poll", "Referee"), HERE / "artifacts"),
    (HERE.parent / "tests" / "support", ("Hostile",), HERE.parent / "tests" / "support"),
)
# EIP-170's limit on a contract's code.
MAX_CODE_BYTES = 24_576
SETTINGS = {
    "evmVersion": "cancun",
    "viaIR": True,
    "optimizer": {"enabled": True, "runs": 300},
    # Without the metadata hash, a change to a comment leaves the bytecode as it is.
    "metadata": {"bytecodeHash": "none"},
}


def compile_contracts(names: tuple[str, ...], folder: Path) -> dict[str, dict[str, Any]]:
    """The compiler's output for each contract, by name. `names` are paths under `folder`, without `.sol`."""
    sources: dict[str, dict[str, str]] = {}
    waiting = [f"{name}.sol" for name in names]
    while waiting:
        unit = waiting.pop()
        if unit not in sources:
            text = ((HERE / "node_modules" if unit.startswith("@") else folder) / unit).read_text("utf-8")
            sources[unit] = {"content": text}
            for path in re.findall(r'^import [^"]*"([^"]+)";', text, re.MULTILINE):
                relative = posixpath.normpath(posixpath.join(posixpath.dirname(unit), path))
                waiting.append(relative if path.startswith(".") else path)
    wanted = ["abi", "evm.bytecode.object", "evm.deployedBytecode.object", "storageLayout"]
    selection = {f"{path}.sol": {posixpath.basename(path): wanted} for path in names}
    output = solcx.compile_standard(
        {"language": "Solidity", "sources": sources, "settings": SETTINGS | {"outputSelection": selection}},
        solc_binary=HERE / "solcjs",
    )
    return {name: compiled for unit in selection for name, compiled in output["contracts"][unit].items()}


def artifacts_of(compiled: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each contract's ABI, creation code and deployed code. The federation's ABI takes in those of its modules."""
    artifacts = {}
    for name, contract in compiled.items():
        deployed = contract["evm"]["deployedBytecode"]["object"]
        size = len(deployed) // 2
        print(f"{name}: {size} of {MAX_CODE_BYTES} bytes")
        if size > MAX_CODE_BYTES:
            sys.exit(f"{name} is too large to deploy; move some of its functions to a module")
        creation = contract["evm"]["bytecode"]["object"]
        artifacts[name] = {"abi": contract["abi"], "bytecode": "0x" + creation, "deployedBytecode": "0x" + deployed}
    if "Federation" in compiled:
        whole = artifacts["Federation"]["abi"]
        for name in map(posixpath.basename, MODULES):
            if _storage(compiled[name]) != _storage(compiled["Federation"]):
                sys.exit(f"{name} and Federation lay out their storage differently; declare all of it under state/")
            whole += [item for item in artifacts[name].pop("abi") if item not in whole]
    return artifacts


def _storage(contract: dict[str, Any]) -> list[tuple[str, str, int]]:
    return [
        (variable["label"], variable["slot"], variable["offset"]) for variable in contract["storageLayout"]["storage"]
    ]


def main(check: bool) -> None:
    """Writes every artifact or, with `check`, exits with an error if one differs from its source."""
    for sources, names, artifacts in BUILDS:
        for name, artifact in artifacts_of(compile_contracts(names, sources)).items():
            path, text = artifacts / f"{name}.json", json.dumps(artifact, indent=1) + "\n"
            if not check:
                path.write_text(text, "utf-8")
            elif path.read_text("utf-8") != text:
                sys.exit(f"{path.name} differs from its source; run python contracts/compile.py and commit it")


if __name__ == "__main__":
    main(check="--check" in sys.argv)
