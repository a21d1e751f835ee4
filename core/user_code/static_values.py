"""Works out the names and paths in a Python file, without running it."""

import ast
import os
from collections.abc import Callable
from pathlib import Path

# Stands for a part of a string that only running the file would give.
UNKNOWN = "\0"

_PATH_FUNCTIONS: dict[str, Callable[..., str]] = {
    "Path": os.path.join,
    "PurePath": os.path.join,
    "join": os.path.join,
    "joinpath": os.path.join,
    "dirname": os.path.dirname,
    "with_name": lambda path, name: os.path.join(os.path.dirname(path), name),
    **dict.fromkeys(("abspath", "realpath", "normpath", "resolve", "absolute"), os.path.normpath),
    **dict.fromkeys(("str", "fspath", "as_posix"), str),
}


class StaticValues:
    """Evaluates string constants, variables, `__file__`, and the usual calls of `pathlib` and `os.path`."""

    def __init__(self, tree: ast.AST, file: Path, package: str) -> None:
        self._variables = {"__file__": str(file), "__package__": package}
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self._variables[name] = self.of(value)

    def of(self, node: ast.expr) -> str:
        """An expression's value as a string, with `UNKNOWN` for each part that cannot be worked out."""
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Name(name):
                return self._variables.get(name, UNKNOWN)
            case ast.JoinedStr(parts):
                return "".join(map(self.of, parts))
            case ast.FormattedValue(value):
                return self.of(value)
            case ast.BinOp(left, ast.Add(), right):
                return self.of(left) + self.of(right)
            case ast.BinOp(left, ast.Div(), right):
                return os.path.join(self.of(left), self.of(right))
            case ast.Attribute(_, "pardir"):
                return os.pardir
            case ast.Attribute(value, "parent"):
                return self._ancestor(value, 1)
            case ast.Subscript(ast.Attribute(value, "parents"), ast.Constant(int(level))):
                return self._ancestor(value, level + 1)
            case ast.Call(function, arguments) if called_name(node) in _PATH_FUNCTIONS:
                return self._called(_PATH_FUNCTIONS[called_name(node)], function, arguments)
        return UNKNOWN

    def _ancestor(self, node: ast.expr, levels: int) -> str:
        path = self.of(node)
        return UNKNOWN if UNKNOWN in path else os.path.normpath(os.path.join(path, *[os.pardir] * levels))

    def _called(self, operation: Callable[..., str], function: ast.expr, arguments: list[ast.expr]) -> str:
        values = [self.of(argument) for argument in arguments]
        # A method's own path comes first. A module, such as `os.path`, has no value.
        if isinstance(function, ast.Attribute) and self.of(function.value) != UNKNOWN:
            values.insert(0, self.of(function.value))
        try:
            return UNKNOWN if any(UNKNOWN in value for value in values) else operation(*values)
        except TypeError:
            return UNKNOWN


def called_name(call: ast.Call) -> str:
    """The last part of a called function's name."""
    return ast.unparse(call.func).rpartition(".")[2]
