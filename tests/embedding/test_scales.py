import numpy as np
import pytest

import kmedist as km
from tests.kernels.built_in import KERNELS, name_of
from tests.reference import assert_close, slow_gram

pytestmark = pytest.mark.usefixtures("one_thread")

SCALES = [0.5, 4.0]


def sample(form):
    rng = np.random.default_rng(0)
    if form == "table":
        return km.Bags(rng.normal(size=(6, 2)), np.arange(7))
    if form == "counts":
        return km.Bags.from_counts(1 + rng.poisson(1, (4, 9)), rng.normal(size=(9, 2)))
    if form == "gaussians":
        return km.Gaussians(rng.normal(size=(5, 2)), rng.random((5, 2)))
    return km.Bags.from_arrays([rng.normal(size=(n, 2)) for n in (5, 130, 2, 9)])


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("bags", {}),
        ("table", {}),
        ("counts", {}),
        ("gaussians", {}),
        ("bags", {"unbiased": True}),
        ("bags", {"level2": "rbf", "normalize": True}),
    ],
)
def test_each_scale_gets_its_own_matrix_or_is_refused(kernel, form, options, small_panels):
    data = sample(form)
    if not hasattr(kernel, "lengthscale") or (
        form == "gaussians" and not kernel.has_gaussian_formula
    ):
        with pytest.raises(km.KmedistError, match="no lengthscale|no formula"):
            km.gram(data, kernel=kernel, scales=SCALES, **options)
        return
    for matrix, scale in zip(
        km.gram(data, kernel=kernel, scales=SCALES, **options), SCALES, strict=True
    ):
        alone = km.gram(data, kernel=kernel.with_params(lengthscale=1.3 * scale), **options)
        assert matrix.kernel == alone.kernel
        np.testing.assert_allclose(matrix.values, alone.values, atol=1e-4)


@pytest.mark.parametrize(
    "kernel", [kernel for kernel in KERNELS if hasattr(kernel, "lengthscale")], ids=name_of
)
def test_scales_between_collections_are_stored(kernel, tmp_path):
    a = sample("bags")
    b = sample("table")
    km.gram(a, b, kernel=kernel, scales=SCALES, store=tmp_path / "{scale}")
    for scale in SCALES:
        expected = slow_gram(kernel.with_params(lengthscale=1.3 * scale), a, b)
        assert_close(km.load(tmp_path / f"{scale:g}").values.compute(), expected)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
@pytest.mark.filterwarnings("ignore:.*off the exact kernel")
def test_scales_are_refused_with_features(kernel):
    with pytest.raises(km.KmedistError, match="one call for each"):
        km.gram(sample("table"), kernel=kernel, features=km.Nystrom(4), scales=SCALES)
