"""`pyproject.toml` lists every package, and declares every library that the source imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from support.projects import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
FOLDERS = SETTINGS["tool"]["setuptools"]["package-dir"]


def sources():
    """Each source file, with the name of its package."""
    for package, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            if "node_modules" not in path.parts:
                yield path, ".".join([package, *path.relative_to(ROOT / folder).parent.parts])


def nodes_of(kind):
    for path, _ in sources():
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind))


def normalised(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_package_goes_into_the_wheel():
    found = {package for path, package in sources() if path.name == "__init__.py"}
    assert found == set(SETTINGS["tool"]["setuptools"]["packages"])


def test_every_imported_library_is_declared():
    project = SETTINGS["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {normalised(requirement) for group in groups for requirement in group}
    imported = {alias.name for _, node in nodes_of(ast.Import) for alias in node.names}
    imported |= {node.module for _, node in nodes_of(ast.ImportFrom)}
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"fedledger"}
    providers = packages_distributions()
    undeclared = {name for name in libraries if not declared & set(map(normalised, providers.get(name, [])))}
    assert undeclared == set()


def test_no_class_name_is_defined_twice():
    places = {}
    for path, node in nodes_of(ast.ClassDef):
        if ROOT / "examples" not in path.parents:
            places.setdefault(node.name, []).append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
