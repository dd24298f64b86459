"""Programs written against a release keep working.

tests/store/test_formats.py checks what releases stored.
"""

import hashlib
import subprocess
import sys
from importlib import import_module

import pytest

from tests import surface
from tests.manual import examples, run_examples
from tests.releases.archives import HERE, RELEASES, SHA256, open_release, released_texts

PAGES = {
    f"{version}/{name}": text
    for version in RELEASES
    for name, text in released_texts(version, ".md").items()
    if examples(text)
}


@pytest.mark.parametrize("path", SHA256, ids=lambda path: path.name)
def test_archives_are_as_they_were_released(path):
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[path]


@pytest.mark.parametrize("version", RELEASES)
def test_the_released_surface_stands(version):
    released = set(released_texts(version, "surface.txt")["tests/surface.txt"].splitlines())
    assert len(released) > 1000
    assert sorted(released - surface.snapshot()) == []


def test_public_names_keep_their_import_paths():
    public = {
        thing.__name__: thing
        for section in surface.sections().values()
        for thing in section.values()
    }
    pinned = dict(
        reversed(line.split(":")) for line in (HERE / "import_paths.txt").read_text().splitlines()
    )
    assert sorted(pinned) == sorted(public), "add each new public name to import_paths.txt"
    for name, module in pinned.items():
        assert getattr(import_module(module), name) is public[name]


@pytest.mark.released_programs
@pytest.mark.parametrize("page", PAGES)
def test_the_released_manual_runs(page, cli):
    run_examples(PAGES[page], page, cli)


@pytest.mark.released_programs
@pytest.mark.parametrize("tests", ["test_pipelines.py", "test_experiments.py"])
@pytest.mark.parametrize("version", RELEASES)
def test_the_released_pipelines_pass_their_own_tests(version, tests, tmp_path):
    with open_release(version) as archive:
        archive.extractall(tmp_path)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--import-mode=importlib",
        f"tests/pipelines/{tests}",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
