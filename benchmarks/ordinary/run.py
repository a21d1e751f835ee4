"""Puts each task of `tasks.py` through `fedledger run`, on three sites. It needs timm and transformers.

python benchmarks/ordinary/run.py [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tasks import BASE, CASES

FEDLEDGER = Path(sys.executable).with_name("fedledger")


def outcome(case, folder):
    """Whether the case went as it should, and what happened."""
    (folder / "task.py").write_text(BASE + case.code)
    (folder / "federation.toml").write_text(f'task = "task.py"\nnodes = 3\nrounds = 2\n{case.settings}')
    command = [FEDLEDGER, "run", "federation.toml", "--out", "run", "--workers", "1"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        said = " ".join(done.stderr.split())
        refused = bool(case.refusal) and case.refusal in said and not (folder / "run").exists()
        return refused, f"exit {done.returncode}, {said[-300:]}"
    rounds = json.loads(subprocess.check_output([FEDLEDGER, "audit", "rounds", "run", "--json"], cwd=folder))
    missing = [row["missing"] for row in rounds]
    return not case.refusal and not any(missing), f"verified, missing {missing}, {rounds[-1]['metrics']}"


def main(*names):
    wrong = 0
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            right, words = outcome(CASES[name], Path(folder))
        wrong += not right
        print(f"{'ok' if right else 'WRONG'}: {name}: {words}", flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
