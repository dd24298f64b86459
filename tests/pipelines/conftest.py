import json
import subprocess
import sys
import time

import pytest

from tests.reference import ROOT


@pytest.fixture
def pipeline(tmp_path):
    def run(name, arguments, status=0):
        command = [sys.executable, ROOT / "pipelines" / name, *arguments.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """The address of a `dask scheduler` with a two-thread `dask worker`, each started apart in another folder."""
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
