"""Stores of every released format open whole."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from kmedist.hashing import fingerprint
from kmedist.read.stored import DATA_CLASSES
from kmedist.store.generation import Generation
from kmedist.store.location import FORMAT_VERSION, Location
from tests.learn.estimators import ESTIMATORS
from tests.store.making_examples import HERE, observed

ARCHIVES = sorted(HERE.glob("format-*.zip"))
# The start of each archive's SHA-256. One that was made again would no longer show that stores
# which users hold can be opened.
CHECKSUMS = {
    "format-1.zip": "361060c68e8abf7a92efe4f08b3383a2",
    "format-2-models.zip": "062a331803a19783ac7d6a2a78199236",
    "format-2-recipes.zip": "892a5530c99fb5bcba4a8da3ef4a3c70",
    "format-2.zip": "cdd5a5abb78ecaf907aaa4a0790879a9",
    "format-3-events.zip": "f60573e83e7473a774144c11cb02087c",
    "format-3-models.zip": "147d1658598db1df3ec4d61f4d8a38cc",
    "format-3-outcomes.zip": "24c8f22e06f5033c0ee2b5401b10b92f",
    "format-3-recipes.zip": "970c940760502b159198eb40883c52ea",
    "format-3-views.zip": "76526aef2baf604d6b41c8671800ffa9",
    "format-3-wide.zip": "a2df535877de6b9ab936ddf33b6cde60",
    "format-3.zip": "fa1842706e1c507d35645211a5b6e22b",
}


def test_no_archive_was_made_again():
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:32] for path in ARCHIVES}
    assert found == CHECKSUMS


def test_an_earlier_store_shows_todays_attributes_under_its_own_checksum(tmp_path):
    written = {
        "kind": "model",
        "estimator": "SMMSearchCV, revision 2",
        "params": {"estimator": {"estimator": "SMMClassifier, revision 2", "params": {}}},
        "recipe": {"layout": "files", "missing": None},
    }
    stored = Generation(Location.from_path(tmp_path), "g", written, {})
    assert stored.attributes == {
        "kind": "model",
        "estimator": "SMMSearchCV",
        "params": {"estimator": {"estimator": "SMMClassifier", "params": {}}},
        "recipe": {"layout": "files", "missing": "refuse"},
        "size_limit": None,
    }
    assert written["recipe"]["missing"] is None
    assert stored.checksum == fingerprint(written, {})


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
    assert kinds == {*DATA_CLASSES, *ESTIMATORS}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_every_kind_keeps_its_values(archive, cli):
    shutil.unpack_archive(archive)
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        cli(f"info {name}")
        found = observed(name)
        for key, values in expected.items():
            if np.asarray(values).dtype.kind == "f":
                # A narrow density magnifies the float32 rounding of its mean fiftyfold.
                rtol = 2e-3 if key == "pdf" else 1e-4
                np.testing.assert_allclose(
                    found[key], values, rtol=rtol, atol=2e-4, err_msg=f"{name}: {key}"
                )
            else:
                assert found[key] == values, (name, key)
