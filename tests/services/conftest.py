"""Real services, on loopback or in network namespaces made here.

`make test-cluster` runs these tests.
"""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.reference import ROOT, long_table, spread_bags


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PATH",
        f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:{ROOT}/.venv-services/bin",
    )
    monkeypatch.chdir(tmp_path)
    long_table(spread_bags(0, 60, size=500)).to_parquet("cells.parquet")


class Shell:
    def __init__(self):
        self.processes = []
        self.prefix = ""

    def start(self, command, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        # A shell's background job hands on an ignored SIGINT.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        self.processes.append(
            subprocess.Popen(shlex.split(self.prefix + command), start_new_session=True, **options)
        )
        return self.processes[-1]

    def run(self, command, status=0, **options):
        done = subprocess.run(
            shlex.split(self.prefix + command),
            capture_output=True,
            text=True,
            timeout=240,
            **options,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    @staticmethod
    def until(condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.05)
        return found

    @staticmethod
    def free_port():
        """Below 22,000, since SeaweedFS also takes the port 10,000 higher."""
        for port in range(12_000 + time.monotonic_ns() % 9000, 22_000):
            with socket.socket() as one, socket.socket() as other, suppress(OSError):
                one.bind(("127.0.0.1", port))
                other.bind(("127.0.0.1", port + 10_000))
                return port


@pytest.fixture
def shell():
    yield (made := Shell())
    for process in made.processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def hosts(shell):
    """Two hosts that share a link and nothing else.

    The shell runs on the first; this gives the second's name.
    """
    near, far = names = f"near{os.getpid()}", f"far{os.getpid()}"
    try:
        for name in names:
            shell.run(f"ip netns add {name}")
        shell.run(f"ip -n {near} link add wire type veth peer name wire netns {far}")
        for number, name in enumerate(names, 1):
            for command in (
                f"addr add 10.213.7.{number}/30 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                shell.run(f"ip -n {name} {command}")
        shell.prefix = f"ip netns exec {near} "
        yield far
    finally:
        shell.prefix = ""
        for name in names:
            shell.run(f"ip netns del {name}", status=None)
