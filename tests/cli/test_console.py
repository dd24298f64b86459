"""Streams that are full or narrow, and text in tables."""

import csv
import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.cli import app, console
from kmedist.cli.tables import as_csv, as_printed_csv
from tests.reference import ROOT

COMPARE = "compare in.csv --bag id"
needs_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def table(tmp_path):
    (tmp_path / "in.csv").write_text("id,x\nŁódź,1.5\nŁódź,2.5\nb,3.5\nb,1.0\n", encoding="utf-8")


@needs_full_disk
@pytest.mark.parametrize(
    "command", [COMPARE, f"{COMPARE} --json", "--help", "fit --help", "--version", "fit --json"]
)
def test_a_full_disk_behind_stdout_is_worth_retrying(cli, monkeypatch, command):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space left" in cli(command, status=75).err


@needs_full_disk
def test_a_full_disk_behind_stderr_stops_nothing(cli, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        assert "Łódź" in cli(COMPARE).out


@needs_full_disk
def test_a_pipeline_prints_to_a_narrow_stream_and_reports_a_full_one():
    script = "import common; common.run(lambda _: print('R²'), common.new_parser('', None, False))"
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-c", script],
            cwd=ROOT / "pipelines",
            env=os.environ | {"PYTHONIOENCODING": "ascii"},
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert done.returncode == 75
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_narrow_stream_gets_escapes(cli, monkeypatch, encoding):
    narrow = io.TextIOWrapper(io.BytesIO(), encoding)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", narrow)
        patch.setattr(sys, "stderr", narrow)
        cli(COMPARE)
        assert rb"\u0141" in narrow.buffer.getvalue()
        cli("info Łódź", status=2)
        for command in app.registered_commands:
            cli(f"{command.callback.__name__} --help")


@pytest.mark.parametrize("separator", [",", "\t"])
def test_text_stays_one_cell_and_no_formula(separator):
    marks = [*map(chr, range(33)), "\r\n", "\x85", "\u2028"]
    inner = [f"a{mark}=2+2" for mark in [*marks, ",", ";", '"']]
    leading = [f"{mark}{start}A1" for mark in ["", *marks] for start in "=+-@"]
    texts = [*inner, *leading, "-1.5"]
    expected = [*inner, *(f"'{text}" for text in leading), "-1.5"]

    def rows(table):
        return list(
            csv.reader(io.StringIO(as_csv(table, separator), newline=""), delimiter=separator)
        )

    for column in (
        texts,
        pd.array(texts, "string"),
        pd.Categorical.from_codes(range(len(texts)), texts),
    ):
        assert rows(pd.DataFrame({"id": column})) == [["id"], *([text] for text in expected)]
    assert rows(pd.DataFrame(columns=texts)) == [expected]


def test_plain_values_are_written_as_pandas_writes_them():
    table = pd.DataFrame(
        {
            "text": ["a b", None, 'c,"'],
            "single": np.array([0.125, np.nan, -np.inf], np.float32),
            "double": [1 / 3, -2e-30, 4.5],
            "whole": [1, -2, 2**60],
            "nullable": pd.array([1, None, 3], "Int64"),
            "flag": [True, False, True],
        }
    )
    assert as_csv(table) == table.to_csv(index=False, lineterminator="\n")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_control_characters_are_spelled_out_but_in_piped_data(capsys, monkeypatch, is_terminal):
    text = "ill\x1b[2J\r\x9b\u202e é"
    spelled = r"ill\x1b[2J\r\x9b\u202e é"
    monkeypatch.setattr(console, "is_terminal", lambda _: is_terminal)
    console.print_note(text)
    console.print_result(text)
    assert capsys.readouterr() == (f"{spelled}\n", f"{spelled}\n")
    console.print_result(as_printed_csv(pd.DataFrame({"label": [text]})))
    assert capsys.readouterr().out == f'label\n"{spelled if is_terminal else text}"\n'
    assert str(km.KmedistError(text)) == str(km.KmedistWarning(text)) == spelled


def test_no_command_ends_without_a_message(cli, monkeypatch):
    def failing(*_):
        raise failure

    monkeypatch.setattr("kmedist.cli.running.protect_inputs", failing)
    failure = KeyboardInterrupt()
    assert "Interrupted" in cli("info store", status=130).err
    failure = EOFError("Ran out of input")
    with pytest.raises(EOFError, match="Ran out"):
        cli("info store")
