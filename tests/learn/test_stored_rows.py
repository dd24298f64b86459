"""No training row can be read back from a stored model, unless the exact kernel was asked for."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.kernels import Block
from kmedist.kernels.features import Views
from kmedist.kernels.features.scalings import NORMAL, STANDARD, ScaledBlock
from kmedist.learn.novelty import sketch
from kmedist.store.generation import open_store

RNG = np.random.default_rng(0)
ROWS = RNG.normal([50, 120, 5, 0], [10, 15, 1, 3], (120, 4))
Y = np.arange(24) % 2
# Every column rises with the others, so their sorted values are the rows.
RISING = np.sort(ROWS[:25], axis=0)


def bags_of(rows, sizes, **options):
    return km.Bags(rows[: sum(sizes)], np.r_[0, np.cumsum(sizes)], **options)


DATA = {
    "bags": bags_of(ROWS, [5] * 24),
    "table": bags_of(ROWS, [1] * 24),
    "rising table": bags_of(RISING, [1] * 24),
    "repeated table": bags_of(np.repeat(ROWS, 3, axis=0), [1] * 24),
    "gaussians": km.Gaussians(ROWS[:24], np.full(24, 1e-6)),
    "one small bag": bags_of(ROWS, [1] + [5] * 23),
    "small among large": bags_of(ROWS, [1, 2, 6] * 8),
    "bags of copies": bags_of(np.repeat(ROWS, 4, axis=0), [4] * 24),
    "one heavy row": bags_of(ROWS, [5] * 24, weights=np.tile([1e9, 1, 1, 1, 1], 24)),
}
MODELS = {
    "classifier": km.SMMClassifier(C=1),
    "linear": km.SMMClassifier("linear", C=1),
    "automatic": km.AutoSMMClassifier(),
    "regressor": km.SMMRegressor(C=1, features=km.Nystrom(200)),
    "automatic regressor": km.AutoSMMRegressor(),
    "ranker": km.SMMRanker(C=1),
    "one class": km.OneClassSMM(),
    "search": km.SMMSearchCV(km.SMMClassifier(), {"C": [1]}, cv=2),
    "embedding": km.MeanEmbedding(features="nystrom"),
}
CASES = [(model, "table") for model in MODELS] + [
    (model, data) for model in ("linear", "automatic") for data in DATA if data != "table"
]
CASES += [("classifier", "bags"), ("classifier", "gaussians")]


def stored_arrays(model, folder):
    model.save(folder / "model.zarr")
    arrays = open_store(folder / "model.zarr").arrays
    values = {name: array.read() for name, array in arrays.items()}
    return {name: array for name, array in values.items() if array.dtype.kind == "f"}


def forms_of(rows, features):
    """Give the rows in every form that a recipient could turn back into them."""
    forms = [rows]
    if features is None:
        return forms
    block = Block.from_points(rows)
    embeddings = features.embed(block)
    forms += [embeddings, sketch(embeddings)]
    if isinstance(features, Views):
        for scaling in (STANDARD, NORMAL):
            forms.append(ScaledBlock(block, scaling, features.arrays, "float64").points)
        for columns in features.columns.values():
            forms += [embeddings[:, columns], sketch(embeddings[:, columns])]
    # A form that is the same for all rows, as the covariance of one point is, tells nothing.
    return [form for form in forms if form.std(axis=0).max() > 1e-6]


def arrays_holding(forms, arrays):
    """Name the arrays in which some row or column is one of the rows of these forms."""
    names = set()
    for form in forms:
        tolerance = 1e-3 * np.sqrt(form.var(axis=0).sum())
        for name, array in arrays.items():
            table = np.atleast_2d(array).reshape(-1, array.shape[-1] if array.ndim else 1)
            for vectors in (table, table.T):
                is_alike = vectors.shape[1] == form.shape[1]
                if is_alike and (cdist(vectors, form) < tolerance).any():
                    names.add(name)
    return names


def rows_of(data):
    return np.asarray(data.means if isinstance(data, km.Gaussians) else data.samples)


@pytest.mark.filterwarnings("ignore::kmedist.KmedistWarning")
@pytest.mark.parametrize(("model_name", "data_name"), CASES)
def test_no_stored_array_holds_a_row(model_name, data_name, tmp_path):
    data = DATA[data_name]
    model = MODELS[model_name].fit(data, Y)
    arrays = stored_arrays(model, tmp_path)
    assert not arrays_holding(forms_of(rows_of(data), model.features_), arrays)
    assert "holds" not in model.facts()


def test_no_bag_of_two_rows_is_a_landmark(tmp_path):
    data = DATA["small among large"]
    model = km.SMMClassifier("linear", C=1).fit(data, Y)
    means = km.embed(data, like=model).values.compute()
    arrays = stored_arrays(model, tmp_path)
    assert not arrays_holding([means[data.sizes == 2]], arrays)
    assert "level2_features_landmarks" in arrays_holding([means[data.sizes == 6]], arrays)


def test_no_bags_covariates_are_stored(tmp_path):
    meta = pd.DataFrame(ROWS[-24:, :3], columns=["age", "weight", "dose"])
    data = bags_of(ROWS, [5] * 24, meta=meta)
    model = km.AutoSMMClassifier(covariates=list(meta)).fit(data, Y)
    columns = model.fit_.covariates.covariates.columns(
        model.fit_.covariates.covariates.values(data)
    )
    assert not arrays_holding([meta.to_numpy(), columns], stored_arrays(model, tmp_path))


def test_a_domain_context_holds_no_row(tmp_path):
    table = np.c_[ROWS[:24], np.r_[0, 1, np.arange(22) // 11 + 2]]
    model = km.DomainContext(group=4, features="nystrom").fit(table)
    assert not arrays_holding(forms_of(ROWS[:24], model.features_), stored_arrays(model, tmp_path))


@pytest.mark.parametrize("features", [None, "exact"])
def test_the_exact_kernel_holds_rows_and_says_so(features, tmp_path):
    model = km.SMMClassifier(C=1, features=features).fit(DATA["bags"], Y)
    assert arrays_holding([ROWS], stored_arrays(model, tmp_path)) == {"support_samples"}
    assert "training rows" in km.load(tmp_path / "model.zarr").facts()["holds"]


@pytest.mark.filterwarnings("ignore:.*off the exact kernel")
def test_a_kernel_that_no_map_comes_close_to_is_refused():
    model = km.SMMClassifier(km.LaplacianL1(1.0), C=1)
    with pytest.raises(km.KmedistError, match="features='exact'"):
        model.fit(DATA["bags"], Y)
