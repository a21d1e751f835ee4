"""What a task's source shows about whether its turns can be replayed. None of it is run."""

import ast
from pathlib import Path

from fedledger.user_code.sources import Sources

# The task's functions that a turn calls while it trains, and the methods through which torch calls a model.
_TRAINING = ("train", "optimizer", "loss", "forward", "collate", "__call__")
_WRITES = {
    *("dump", "mkdir", "rename", "save", "save_file", "save_model", "save_pretrained", "savetxt", "savez"),
    *("to_csv", "to_parquet", "touch", "unlink", "write", "write_bytes", "write_text", "writerow", "writerows"),
}
_NETWORK = {"connect", "execute", "get_object", "read_sql", "request", "requests", "urlopen"}
_READS = {
    *("environ", "getenv", "getpid", "gethostname", "cpu_count", "mem_get_info", "virtual_memory"),
    *("monotonic", "now", "perf_counter", "time", "time_ns", "today"),
    *_NETWORK,
    *("exists", "glob", "is_dir", "is_file", "isfile", "iterdir", "listdir", "load", "load_file", "load_model"),
    *("loadtxt", "open", "read", "read_bytes", "read_csv", "read_parquet", "read_text", "rglob", "stat"),
}


class TaskCode:
    """Reads the task file and the user's files that it imports. It goes by names, and errs on the side of caution.

    `imports` holds the top-level packages that they import. `writes` and `reads` name a call, if there is one, through
    which training may change or consult something outside the turn: a file, the clock, the environment. The last two
    attributes say where a data set of the user's may fetch each record from when it is asked for it.
    """

    def __init__(self, task_file: Path) -> None:
        self.files = list(Sources(task_file).followed)
        parts = [part for tree in _trees(self.files) for part in ast.walk(tree)]
        self.imports = {name.partition(".")[0] for part in parts for name in _imported(part)}
        self.uses_sets = any(map(_makes_set, parts))
        used = _names_used_by(_TRAINING, parts)
        self.writes = min(used & _WRITES, default=None)
        self.reads = min(used & {*_READS, "node.data"}, default=None)
        fetching = _names_used_by(("__getitem__",), parts)
        self.fetches_from_files = bool(fetching & _READS)
        self.fetches_from_network = bool(fetching & _NETWORK)


def _trees(files: list[Path]) -> list[ast.Module]:
    trees = []
    for file in files:
        try:
            trees.append(ast.parse(file.read_bytes()))
        except SyntaxError:
            # Such a file can never be imported, so no turn runs it.
            continue
    return trees


def _imported(part: ast.AST) -> list[str]:
    if isinstance(part, ast.Import):
        return [alias.name for alias in part.names]
    return [part.module] if isinstance(part, ast.ImportFrom) and part.module else []


def _makes_set(part: ast.AST) -> bool:
    named = isinstance(part, ast.Name) and part.id in ("set", "frozenset", "hash")
    return named or isinstance(part, ast.Set | ast.SetComp)


def _names_used_by(functions: tuple[str, ...], parts: list[ast.AST]) -> set[str]:
    """The names in some functions, and in every function or class of the user's that those name."""
    definitions: dict[str, list[ast.AST]] = {}
    for part in parts:
        if isinstance(part, ast.FunctionDef | ast.ClassDef):
            definitions.setdefault(part.name, []).append(part)
    used: set[str] = set()
    waiting = list(functions)
    while waiting:
        for definition in definitions.pop(waiting.pop(), []):
            names = _names_in(definition)
            used |= names
            waiting += names
    return used


def _names_in(definition: ast.AST) -> set[str]:
    """Leaves out a function's own arguments, such as `dataset` and `model`, which the task's functions share."""
    parts = list(ast.walk(definition))
    arguments = {part.arg for part in parts if isinstance(part, ast.arg)}
    names = {part.id for part in parts if isinstance(part, ast.Name)} - arguments
    for part in parts:
        if isinstance(part, ast.Attribute) and part.attr not in ("dataset", "model"):
            names |= {part.attr, ast.unparse(part)}
    return names
