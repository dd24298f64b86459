"""Regions in wide data, which are found among principal components and named by raw columns."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.errors import DataError

GENES = [f"G{i}" for i in range(200)]
N_RAISED = 20


def donors(seed):
    """Make a table of cells, and mark those whose first genes are a little raised."""
    rng = np.random.default_rng(seed)
    cells = rng.normal(size=(20 * 60, len(GENES)))
    donor = np.repeat(np.arange(20), 60)
    is_raised = (rng.random(len(cells)) < 0.12) & (donor % 2 == 1)
    cells[is_raised, :N_RAISED] += 1.4
    return pd.DataFrame(cells, columns=GENES).assign(donor=donor, ill=donor % 2), is_raised


@pytest.fixture(scope="module")
def result():
    return km.compare(km.read_bags(donors(0)[0], bag="donor", label="ill"), n_permutations=199)


def test_a_state_is_named_by_its_genes(result):
    raised = {f"high {gene}" for gene in GENES[:N_RAISED]}
    markers = result.regions["markers"][0]
    assert len(raised.intersection(markers.split(", "))) == 10
    assert result.regions["rule"][0].split()[0] in GENES[:N_RAISED]
    assert markers in " ".join(str(result).split())


def test_new_cells_are_assigned_though_a_gene_is_lacking(result):
    table, is_raised = donors(1)
    with pytest.warns(km.KmedistWarning, match="lacking"):
        is_assigned = result.assign(table.drop(columns=["G0", "ill"]))["region"].to_numpy() == 1
    assert is_assigned[is_raised].mean() > 0.7
    assert is_raised[is_assigned].mean() > 0.8


def test_two_samples_need_the_same_columns():
    table = donors(0)[0][GENES][:30]
    with pytest.raises(DataError, match="no column 'G0'"):
        km.compare(table, table.drop(columns="G0"))
