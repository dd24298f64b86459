"""Stores of every released format open whole."""

import json
import re
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from kmedist.loading import _COLLECTIONS
from kmedist.models.parameters import _MODULES
from kmedist.store.versions import FORMAT_VERSION
from tests.store.making_examples import HERE, WRITERS, observed

ARCHIVES = [HERE / f"{name}.zip" for name in WRITERS]


def test_every_format_has_an_archive():
    assert {f"format-{version}" for version in range(1, FORMAT_VERSION + 1)} <= set(WRITERS)


def test_every_kind_is_in_an_archive():
    kinds = set()
    for path in ARCHIVES:
        with ZipFile(path) as archive:
            for name in filter(
                re.compile(r"[^/]+/g\w{32}/zarr.json").fullmatch, archive.namelist()
            ):
                attributes = json.loads(archive.read(name))["attributes"]
                kinds.add(attributes.get("estimator") or attributes["kind"])
    assert kinds == {*_COLLECTIONS, *_MODULES}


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
