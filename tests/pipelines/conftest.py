import json
import logging
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.reference import ROOT

PIPELINES = ROOT / "pipelines"


@pytest.fixture
def pipeline(tmp_path, monkeypatch, capsys):
    """Runs a script as `python SCRIPT` would, but in this process, which has imported the
    libraries.
    """
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("kmedist")
    level = log.level

    def run(name, arguments, status=0):
        script = PIPELINES / name
        ended_with = 0
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [str(script), *arguments.split()])
            patch.setattr(sys, "path", [str(script.parent), *sys.path])
            # The script's logging.basicConfig acts only if there is no handler yet.
            patch.setattr(logging.root, "handlers", [])
            try:
                runpy.run_path(str(script), run_name="__main__")
            except SystemExit as exit:
                ended_with = exit.code
        done = subprocess.CompletedProcess(script, ended_with, *capsys.readouterr())
        assert done.returncode == status, done.stderr
        return done

    yield run
    log.setLevel(level)
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "").is_relative_to(PIPELINES):
            del sys.modules[name]


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """The address of a `dask scheduler` with a two-thread `dask worker`, each started apart in
    another folder.
    """
    folder = tmp_path_factory.mktemp("dask")
    shared = [
        "--host",
        "127.0.0.1",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "scheduler.json",
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *role, *shared], cwd=folder, stderr=subprocess.DEVNULL
        )
        for role in (["scheduler", "--port", "0"], ["worker", "--nthreads", "2", "--no-nanny"])
    ]
    try:
        for _ in range(600):
            try:
                address = json.loads((folder / "scheduler.json").read_text())["address"]
                break
            except (OSError, ValueError):
                time.sleep(0.1)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()
