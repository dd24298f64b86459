"""Stores of every released format open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from kmedist.loading import _COLLECTIONS
from kmedist.models.parameters import _MODULES
from kmedist.store.generation import open_store
from kmedist.store.location import FORMAT_VERSION
from tests.store.making_examples import HERE, observed


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_kind_keeps_its_values(version, cli):
    shutil.unpack_archive(HERE / f"format-{version}.zip")
    kinds = set()
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        cli(f"info {name}")
        found = observed(name)
        kinds.add(open_store(name).attributes.get("estimator") or open_store(name).kind)
        for key, values in expected.items():
            if np.asarray(values).dtype.kind == "f":
                np.testing.assert_allclose(
                    found[key], values, rtol=1e-4, atol=2e-4, err_msg=f"{name}: {key}"
                )
            else:
                assert found[key] == values, (name, key)
    assert version < FORMAT_VERSION or kinds == {*_COLLECTIONS, *_MODULES}
