"""Stores of every released format open whole."""

import json
import re
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from kmedist.loading import DATA_CLASSES
from kmedist.models.parameters import _MODULES
from kmedist.store.location import FORMAT_VERSION
from tests.store.making_examples import HERE, observed

ARCHIVES = sorted(HERE.glob("format-*.zip"))


def test_every_format_has_an_archive():
    wanted = {HERE / f"format-{version}.zip" for version in range(1, FORMAT_VERSION + 1)}
    assert wanted <= set(ARCHIVES), "run python -m tests.store.making_examples"


def test_every_kind_is_in_an_archive():
    kinds = set()
    for path in ARCHIVES:
        with ZipFile(path) as archive:
            for name in filter(
                re.compile(r"[^/]+/g\w{32}/zarr.json").fullmatch, archive.namelist()
            ):
                attributes = json.loads(archive.read(name))["attributes"]
                kind = attributes.get("estimator") or attributes["kind"]
                kinds.add(kind.partition(",")[0])
    assert kinds == {*DATA_CLASSES, *_MODULES}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_every_kind_keeps_its_values(archive, cli):
    shutil.unpack_archive(archive)
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        cli(f"info {name}")
        found = observed(name)
        for key, values in expected.items():
            if np.asarray(values).dtype.kind == "f":
                np.testing.assert_allclose(
                    found[key], values, rtol=1e-4, atol=2e-4, err_msg=f"{name}: {key}"
                )
            else:
                assert found[key] == values, (name, key)
