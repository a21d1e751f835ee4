"""A kept version of a project still runs after the original has been edited, and only if it has the right hashes."""

import pytest

from fedledger.config.schema import Config
from fedledger.user_code.loading import load_module
from fedledger.user_code.versions import ProjectVersion, ProjectVersions, code_difference

from support.projects import project

TASK = """
from pathlib import Path
from kept_settings import WIDTH

HERE = Path(__file__).resolve().parent
READ = (HERE / "beside.txt").read_text() + (HERE.parent / "above.txt").read_text()
"""


@pytest.fixture
def first(tmp_path):
    path = project(tmp_path / "work/project", "nodes = 2\nrounds = 3", TASK)
    path.with_name("kept_settings.py").write_text("WIDTH = 1\n")
    path.with_name("beside.txt").write_text("patient")
    (tmp_path / "work/above.txt").write_text(" records")
    return Config.load(path)


def kept(tmp_path, config):
    versions = ProjectVersions(tmp_path / "home", "0xABC")
    versions.keep(config)
    return versions, ProjectVersion.of(config)


def test_a_kept_version_runs_its_own_code_on_the_data_around_the_original(tmp_path, first):
    versions, version = kept(tmp_path, first)
    first.path.with_name("kept_settings.py").write_text("WIDTH = 2\n")
    earlier = versions.find(version)
    module = load_module(earlier.task)
    assert module.WIDTH == 1
    assert module.READ == "patient records"
    assert code_difference(earlier, first)[-2:] == ["-WIDTH = 1", "+WIDTH = 2"]
    assert versions.find(ProjectVersion.of(first)) is None


def test_no_data_is_copied_or_linked_into_the_home(tmp_path, first):
    kept(tmp_path, first)
    (copy,) = (path for path in (tmp_path / "home").rglob("*") if not path.is_dir())
    assert b"patient".hex() not in copy.read_text()


def test_a_version_that_came_as_code_alone_finds_the_data_beside_an_older_one(tmp_path, first):
    versions, _ = kept(tmp_path, first)
    arrived = project(tmp_path / "work/mail", "nodes = 2\nrounds = 3", TASK)
    arrived.with_name("kept_settings.py").write_text("WIDTH = 3\n")
    _, version = kept(tmp_path, Config.load(arrived))
    assert load_module(versions.find(version).task).READ == "patient records"


def test_a_copy_that_was_altered_is_not_used(tmp_path, first):
    versions, version = kept(tmp_path, first)
    (copy,) = (tmp_path / "home").rglob("*.json")
    copy.write_text(copy.read_text().replace(b"WIDTH = 1".hex(), b"WIDTH = 9".hex()))
    assert versions.find(version) is None


def test_more_rounds_need_no_new_files(tmp_path, first):
    versions, version = kept(tmp_path, first)
    longer = first.terms.model_copy(update={"rounds": 8})
    assert versions.find(version._replace(config=longer.hash, rounds=8)).terms == longer
