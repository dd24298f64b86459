import json
from contextlib import contextmanager
from typing import NamedTuple

import dask
import pytest

from kmedist.cli import main
from kmedist.compute import planning
from kmedist.loops import small


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes small data take many tasks and chunks."""
    monkeypatch.setattr(planning, "_MIN_CHUNK_ROWS", 50)


@pytest.fixture(params=["compiled", "numpy"])
def either_way(request, monkeypatch):
    """Sends inputs of any size through the compiled loops, and then through NumPy."""
    monkeypatch.setattr(small, "is_small", lambda *sizes: request.param == "numpy")


@pytest.fixture
def no_compute():
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    @contextmanager
    def refusing():
        with dask.config.set(scheduler=refuse):
            yield

    return refusing


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        with pytest.raises(SystemExit) as exit:
            main([*command.split(), *map(str, more)])
        result = Run(exit.value.code, *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run
