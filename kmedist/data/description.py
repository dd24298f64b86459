"""Data in words: its facts, how it was prepared, and how faithful it is if it was squashed."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from kmedist.summary import Facts, Metric, Scoreboard, Summary, format_fact

if TYPE_CHECKING:
    from kmedist.data.collection import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.matrices import BagMatrix, Gram
    from kmedist.data.recipes import Recipe
    from kmedist.kernels import Kernel
    from kmedist.kernels.features import FeatureMap

# Labels with more distinct values than this are not counted as classes.
MAX_COUNTED_LABELS = 100
_SHOWN_OPTIONS = ("time", "cutoff", "lookback", "batch")
# The measures in a squashed set's ``fidelity``. Only supervised squashing has the first two.
FIDELITY_METRICS = {
    "accuracy": Metric("accuracy", 1, "the share of predictions that are right"),
    "r2": Metric("R²", 1, "the share of the variance explained"),
    "mmd": Metric("MMD", -1, "the kernel's distance from the full data"),
    "mean_error": Metric("error of the means", -1, "the largest, in standard deviations"),
    "covariance_error": Metric("error of the covariances", -1, "the largest, as a correlation"),
    "quantile_error": Metric("error of the quantiles", -1, "the largest, as a share of the rows"),
}
_MMD_KINDS = {
    "exact": "The MMD is exact.",
    "estimated": "The MMD is estimated, with features that played no part in choosing the summary.",
    "bound": "The MMD is a bound: that of the merge, plus those of its parts.",
}


def data_facts(data: Collection | Coreset) -> Facts:
    """Gather what ``kmedist info``, pages and notebooks show of a collection or a coreset.

    The classes import this module for their notebook views, so it goes by their ``kind``.
    """
    if data.kind == "coreset":
        return _coreset_facts(cast("Coreset", data))
    facts = _collection_facts(cast("Collection", data))
    if data.kind in ("embeddings", "gram"):
        facts |= _matrix_facts(cast("BagMatrix", data))
    if data.kind == "gram":
        facts |= _gram_facts(cast("Gram", data))
    return facts


def _coreset_facts(coreset: Coreset) -> Facts:
    return {
        "n_samples": len(coreset),
        "total_weight": float(coreset.weights.sum()),
        "columns": None if coreset.columns is None else list(coreset.columns),
        "kept": list(coreset.kept) or None,
        "kernel": settings_of(coreset.kernel),
    }


def _collection_facts(data: Collection) -> Facts:
    return {
        "n_bags": len(data),
        "n_samples": int(data.counts.sum()),
        "n_columns": data.n_columns,
        "columns": None if data.columns is None else list(data.columns),
        "bag_sizes": {
            "min": int(data.counts.min()),
            "median": float(np.median(data.counts)),
            "max": int(data.counts.max()),
        },
        "label_counts": _label_counts(data.labels),
        "n_groups": None if data.groups is None else len(np.unique(data.groups)),
    } | {key: value for key, value in (data.recipe or {}).items() if key in _SHOWN_OPTIONS}


def _label_counts(labels: np.ndarray | None) -> dict[str, int] | None:
    """Count the bags that have each label. Give None unless the labels look like classes."""
    if labels is None or labels.ndim != 1 or labels.dtype.kind in "fV":
        return None
    names, counts = np.unique(labels, return_counts=True)
    if len(names) > MAX_COUNTED_LABELS:
        return None
    return dict(zip(map(str, names), counts.tolist(), strict=True))


def _matrix_facts(matrix: BagMatrix) -> Facts:
    return {
        "kernel": settings_of(matrix.kernel),
        "features": settings_of(matrix.features),
        "approximation_error": matrix.error,
    }


def _gram_facts(gram: Gram) -> Facts:
    finish = gram.space.finish
    return {
        "shape": list(gram.shape),
        "level2": settings_of(gram.level2),
        "normalize": finish.normalize,
        "unbiased": finish.unbiased,
        "trace": finish.trace,
    }


def settings_of(settings: Kernel | FeatureMap | None) -> Facts | None:
    """Give the name and the parameters of a kernel or a feature map."""
    if settings is None:
        return None
    return {"name": settings.name, **settings.get_params()}


def summarize_fidelity(fidelity: Facts) -> Summary:
    """Say how much smaller a squashed set is, and set its errors beside a random sample's."""
    random_sample = fidelity["random_sample"]
    baselines = {"random_sample": random_sample}
    if fidelity.get("random_sample_of_equal_bytes"):
        baselines["random_sample_of_equal_bytes"] = fidelity["random_sample_of_equal_bytes"]
    errors = {name: fidelity[name] for name in random_sample}
    scores = Scoreboard("summary", FIDELITY_METRICS, errors, baselines)
    return Summary(
        "Squashed data",
        f"{fidelity['n_rows']:,} rows became {fidelity['n_kept']:,}, which is "
        f"{fidelity['compression_rows']:,.1f}× fewer, "
        f"in {fidelity['compression_bytes']:,.1f}× fewer bytes",
        verdict=scores.verdict(),
        tables=[scores.table()],
        notes=[_MMD_KINDS[fidelity["mmd_kind"]]],
        background=["The random sample has as many rows as the summary."],
        fields={"fidelity": fidelity},
    )


def preparation_notes(recipe: Recipe | None) -> list[str]:
    """Name any compensation, transform, alignment and thinning in a recipe, in a sentence each."""
    recipe = recipe or {}
    notes = []
    if recipe.get("compensate"):
        notes.append("Each file was compensated by its own spillover matrix.")
    columns: dict[str, list[str]] = {}
    for name, function in (recipe.get("transform") or {}).items():
        columns.setdefault(function, []).append(name)
    for function, names in columns.items():
        notes.append(f"The transform {function} was applied to {format_fact(names)}.")
    if "batch" in recipe:
        notes.append(
            f"The batches of {recipe['batch']!r} were scaled and shifted to one reference."
        )
    if "thin" in recipe:
        notes.append(f"Each bag was thinned to at most {recipe['thin']['size']:,} random points.")
    return notes


def facts_html(title: str, facts: Facts) -> str:
    """Lay facts out as a table for a notebook."""
    return Summary(title, facts=facts).as_html()
