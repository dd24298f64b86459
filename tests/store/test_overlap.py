"""No job or command writes over what it reads."""

import os
from pathlib import Path

import numpy as np
import pytest

import kmedist as km
from kmedist.cli.running import INPUTS, OUTPUTS
from kmedist.store.output_files import refuse_overlap
from tests import surface
from tests.reference import long_table, snapshot, spread_bags

FEW = km.Nystrom(8)
REPLACE = {"store": "link/s", "overwrite": True}


@pytest.fixture
def bags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    os.symlink("data", "link")
    return spread_bags(0, 12, size=10)


@pytest.mark.parametrize(
    "spelling",
    [
        "link/s",
        "data/../data/s/",
        "hard",
        "file://{}/link/s",
        "local://{}/data/s",
        "simplecache::file://{}/data/s",
    ],
)
def test_every_spelling_of_a_local_path(spelling, bags, tmp_path):
    Path("data/s").touch()
    os.link("data/s", "hard")
    refuse_overlap("data/s2", [spelling.format(tmp_path)])
    with pytest.raises(km.KmedistError, match="is the input"):
        refuse_overlap("data/s", [spelling.format(tmp_path)])


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ("memory:///a//s/", "is the"),
        ("memory://a/s/t.csv", "inside"),
        ("memory://a/t/..", "contains"),
    ],
)
def test_urls_and_nesting(output, problem):
    refuse_overlap(output, ["memory://b/s", "/a/s"])
    with pytest.raises(km.KmedistError, match=problem):
        refuse_overlap(output, ["memory://a/s"])


def rows(stored):
    return stored.samples[:100]


def make(kind, bags):
    if kind == "bags":
        return bags
    if kind == "coreset":
        return km.squash_rows(bags.samples, 9)
    return (
        km.embed(bags, features=FEW)
        if kind == "embeddings"
        else km.MeanEmbedding(features=FEW).fit(bags)
    )


JOBS = {
    "embed": ("bags", lambda stored, _: km.embed(stored, **REPLACE)),
    "gram": ("bags", lambda stored, other: km.gram(other, stored, **REPLACE)),
    "held gram": (
        "bags",
        lambda stored, other: km.gram(other, stored).save("link/s", overwrite=True),
    ),
    "subset": ("bags", lambda stored, _: stored[:3].save("link/s", overwrite=True)),
    "rebuilt": (
        "bags",
        lambda stored, _: km.Bags(rows(stored) + 1, [0, 100]).save("link/s", overwrite=True),
    ),
    "gaussians": (
        "bags",
        lambda stored, _: km.Gaussians.from_bags(stored).save("link/s", overwrite=True),
    ),
    "held embeddings": (
        "bags",
        lambda stored, _: km.embed(stored, features=FEW).save("link/s", overwrite=True),
    ),
    "model": (
        "bags",
        lambda stored, _: km.SMMClassifier(C=1).fit(stored).save("link/s", overwrite=True),
    ),
    "squash_bags": ("bags", lambda stored, _: km.squash_bags(stored, 3, fidelity=False, **REPLACE)),
    "squash_rows": ("bags", lambda stored, _: km.squash_rows(rows(stored), 3, **REPLACE)),
    "supervised": (
        "bags",
        lambda stored, _: km.squash_supervised(rows(stored), np.arange(100) % 2, 4, **REPLACE),
    ),
    "merge": ("coreset", lambda stored, _: km.merge_coresets([stored], 3, **REPLACE)),
    "like a coreset": (
        "coreset",
        lambda stored, other: km.squash_rows(other.samples, 3, like=stored, **REPLACE),
    ),
    "like embeddings": (
        "embeddings",
        lambda stored, other: km.embed(other[:3], like=stored, **REPLACE),
    ),
    "like a model": (
        "model",
        lambda stored, other: km.squash_bags(other, 3, like=stored, fidelity=False, **REPLACE),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_jobs_spare_their_inputs(name, bags):
    kind, job = JOBS[name]
    make(kind, bags).save("data/s")
    before = snapshot("data")
    with pytest.raises(km.KmedistError, match="is the input"):
        job(km.load("data/s"), bags)
    assert snapshot("data") == before


def test_what_loses_nothing_is_allowed(bags):
    earlier = km.embed(bags[:6], features=FEW, store="e")
    assert len(km.embed(bags[6:], like=earlier, store="e", append=True)) == 12
    km.SMMClassifier(C=1).fit(km.load("e")).save("m")
    model = km.load("m")
    model.save("m", overwrite=True)
    assert len(km.embed(bags[:3], like=model, store="e", overwrite=True)) == 3


@pytest.mark.parametrize(
    "command",
    [
        "evaluate data/cells.csv --bag bag --label label -o link/cells.csv",
        "evaluate data/s --label-table data/cells.csv --label label -o link/cells.csv",
        "compare data/*.csv --bag bag -o link/cells.csv",
        "predict data/m link/cells.csv -o data/cells.csv",
        "predict data/m data/s -o data/m/predictions.csv",
        "explain data/m link/cells.csv --by-column data/cells.csv",
        "fit data/s --pairs data/cells.csv -o link/cells.csv",
        "embed data/s --like data/m -o link/m",
        "ingest link/s -o data/s",
        "conditional data/cells.csv --label u --test data/s -o link/s",
        "squash data/cells.csv --size 3 -o link/cells.csv",
        "report data/cells.csv --bag bag -o alias.html",
    ],
)
def test_commands_spare_their_inputs(command, bags, cli):
    long_table(bags).to_csv("data/cells.csv", index=False)
    os.symlink("data/cells.csv", "alias.html")
    bags.save("data/s")
    make("model", bags).save("data/m")
    before = snapshot("data")
    assert "the input" in cli(command, "--overwrite", status=2).err
    assert snapshot("data") == before


def test_every_path_that_a_command_takes_is_known_to_the_guard():
    for name, command in surface.commands().items():
        for parameter in command.params:
            is_argument = not parameter.opts[0].startswith("-")
            is_path = is_argument or {"STORE", "FILE", "DATA", "CSV", "HTML"} & set(
                str(parameter.metavar).split("|")
            )
            if is_path and name not in ("info", "doctor"):
                assert parameter.name in (*INPUTS, *OUTPUTS), name
