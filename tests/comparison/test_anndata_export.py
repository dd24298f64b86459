import anndata
import numpy as np
import pandas as pd
import pytest

import kmedist as km


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Cells in random order, of which those that are marked ``rare`` stand apart."""
    rng = np.random.default_rng(0)
    donor = rng.integers(12, size=1500)
    is_rare = (donor % 2 == 1) & (rng.random(1500) < 0.15)
    obs = pd.DataFrame({"donor": donor, "ill": donor % 2, "rare": is_rare})
    obs.index = pd.Index([f"cell{i}" for i in range(1500)], dtype=object)
    adata = anndata.AnnData(rng.normal(9 * is_rare[:, None], 1, (1500, 2)), obs)
    path = tmp_path_factory.mktemp("anndata") / "cells.h5ad"
    adata.write_h5ad(path)
    bags = km.read_bags(path, bag="donor", label="ill")
    return adata, bags, km.compare(bags, n_permutations=199)


def test_regions_reach_their_cells_in_any_order_and_can_be_saved(study, tmp_path):
    adata, _, result = study
    some = adata[np.random.default_rng(0).permutation(1500)[:900]].copy()
    km.to_anndata(result, some)
    some.write_h5ad(tmp_path / "out.h5ad")
    saved = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(saved.obs["kmedist_region"] == "1", some.obs["rare"])
    shares = saved.uns["kmedist_shares"].set_index("id")["region_1"]
    expected = adata.obs.groupby("donor")["rare"].mean()
    np.testing.assert_allclose(shares[expected.index.astype(str)], expected)


def test_scores_of_some_bags_leave_the_other_cells_missing(study):
    adata, bags, _ = study
    adata = adata[::-1].copy()
    explanation = km.SMMClassifier(C=1, calibrate=False).fit(bags).explain(bags[[5, 2]])
    km.to_anndata(explanation, adata)
    points = explanation.points
    written = adata.obs.loc[[f"cell{row - 1}" for row in points["row"]], "kmedist_score"]
    np.testing.assert_array_equal(written, points["score"])
    assert adata.obs["kmedist_score"].notna().sum() == len(points)


def test_other_cells_of_the_same_names_are_refused(study):
    adata, _, result = study
    other = adata[::-1].copy()
    other.obs_names = adata.obs_names
    with pytest.raises(km.KmedistError, match="other cells"):
        km.to_anndata(result, other)
    other.obs_names = adata.obs_names + "x"
    with pytest.raises(km.KmedistError, match="None of the result's cells"):
        km.to_anndata(result, other)
    assert "kmedist_region" not in other.obs


def test_cells_of_a_store_are_found_by_their_values_or_refused(study, tmp_path):
    adata, bags, _ = study
    bags.save(tmp_path / "bags")
    stored = km.load(tmp_path / "bags")
    result = km.compare(stored, n_permutations=199)
    # Each cell trades places within its donor, so the donors' order shows nothing.
    order = np.arange(1500)
    for own in adata.obs.groupby("donor").indices.values():
        order[own] = own[::-1]
    for target in (adata[order].copy(), adata[order[:700]].copy()):
        km.to_anndata(result, target)
        np.testing.assert_array_equal(target.obs["kmedist_region"] == "1", target.obs["rare"])
    rescaled = anndata.AnnData(2 * adata.X, adata.obs)
    for refused, target in ((result, rescaled), (result.assign(stored), adata[order].copy())):
        with pytest.raises(km.KmedistError, match="keep='obs_names'"):
            km.to_anndata(refused, target)


def test_a_store_that_keeps_the_names_takes_any_result(study, tmp_path):
    adata, _, result = study
    km.read_bags(adata, bag="donor", keep="obs_names").save(tmp_path / "bags")
    target = adata[::-1].copy()
    km.to_anndata(result.assign(km.load(tmp_path / "bags")), target)
    np.testing.assert_array_equal(target.obs["kmedist_region"] == "1", target.obs["rare"])


def test_names_that_repeat_between_donors_are_told_apart_by_those(study, tmp_path):
    adata = study[0].copy()
    with pytest.warns(UserWarning, match="not unique"):
        adata = anndata.AnnData(
            adata.X,
            adata.obs.set_index(adata.obs.groupby("donor").cumcount().astype(str).astype(object)),
        )
    adata.write_h5ad(tmp_path / "cells.h5ad")
    km.to_anndata(study[2].assign(km.read_bags(tmp_path / "cells.h5ad", bag="donor")), adata)
    np.testing.assert_array_equal(adata.obs["kmedist_region"] == "1", adata.obs["rare"])


def test_a_file_that_was_saved_again_is_refused(study, tmp_path):
    adata = study[0].copy()
    adata.write_h5ad(tmp_path / "cells.h5ad")
    bags = km.read_bags(tmp_path / "cells.h5ad", bag="donor", label="ill")
    points = study[2].assign(bags)
    adata[::-1].copy().write_h5ad(tmp_path / "cells.h5ad")
    with pytest.raises(km.KmedistError, match="changed since it was read"):
        km.to_anndata(points, adata)
