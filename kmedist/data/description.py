"""What there is to say of data, as JSON values, as text and as HTML."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING, Any, cast

import numpy as np

if TYPE_CHECKING:
    from kmedist.data.bag_matrix import BagMatrix
    from kmedist.data.collection import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.gram import Gram
    from kmedist.kernels import Kernel
    from kmedist.kernels.features import FeatureMap

Facts = dict[str, Any]
_MOST_LISTED = 12
_MOST_LABELS_COUNTED = 100
_BASELINE_TITLES = {
    "svm_on_means": "SVM on the bag means",
    "augmented_svm": "SVM on drawn points",
    "random_sample_of_equal_bytes": "random, of equal bytes",
}


def data_facts(data: Collection | Coreset) -> Facts:
    """What ``kmedist info``, reports and notebooks show of a collection or a coreset."""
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
        "n_samples": int(data.sizes.sum()),
        "n_columns": data.n_columns,
        "columns": None if data.columns is None else list(data.columns),
        "bag_sizes": {
            "min": int(data.sizes.min()),
            "median": float(np.median(data.sizes)),
            "max": int(data.sizes.max()),
        },
        "label_counts": _label_counts(data.labels),
        "n_groups": None if data.groups is None else len(np.unique(data.groups)),
    }


def _label_counts(labels: np.ndarray | None) -> dict[str, int] | None:
    """How many bags have each label, if the labels look like classes."""
    if labels is None or labels.ndim != 1 or labels.dtype.kind == "f":
        return None
    names, counts = np.unique(labels, return_counts=True)
    if len(names) > _MOST_LABELS_COUNTED:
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
    """The name and parameters of a kernel or a feature map."""
    if settings is None:
        return None
    return {"name": settings.name, **settings.get_params()}


def fidelity_metrics(fidelity: Facts) -> tuple[Facts, dict[str, Facts]]:
    """The figures of a squashed summary, and the same figures for each of its rivals."""
    random_sample = fidelity["random_sample"]
    rivals = {"random_sample": random_sample}
    equal_bytes = fidelity.get("random_sample_of_equal_bytes")
    if equal_bytes:
        rivals["random_sample_of_equal_bytes"] = dict.fromkeys(random_sample) | equal_bytes
    return {name: fidelity[name] for name in random_sample}, rivals


def baseline_title(name: str) -> str:
    return _BASELINE_TITLES.get(name, name.replace("_", " "))


def format_score(value: float | None) -> str:
    """A metric as it stands in a table of results."""
    if value is None:
        return "-"
    if value == 0 or 0.01 <= abs(value) < 1e9:
        return f"{value:.3f}"
    return f"{value:.2e}"


def format_estimate(value: float, low: float, high: float) -> tuple[str, str]:
    """A figure and its interval, in the one notation that suits the largest of them."""
    largest = max(abs(low), abs(high))
    form = "z.3f" if largest == 0 or 0.005 <= largest < 1e9 else ".2e"
    return f"{value:{form}}", f"{low:{form}} to {high:{form}}"


def as_range(interval: tuple[float, float]) -> str:
    return format_estimate(interval[0], *interval)[1]


def format_fact(value: object) -> str:
    """A fact on one line, with numbers rounded and long lists cut short."""
    if isinstance(value, dict):
        return _list_as_text([_entry_as_text(name, item) for name, item in value.items()])
    if isinstance(value, list | tuple):
        return _list_as_text(list(value))
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def _entry_as_text(name: str, value: object) -> str:
    if name == "name" and isinstance(value, str):
        return value
    return f"{name}: {format_fact(value)}"


def _list_as_text(items: list[object]) -> str:
    shown = []
    for item in items[:_MOST_LISTED]:
        text = format_fact(item)
        # Commas within numbers would read as further items.
        shown.append(text.replace(",", "") if isinstance(item, int | float) else text)
    if len(items) > _MOST_LISTED:
        shown.append(f"and {len(items) - _MOST_LISTED:,} more")
    return ", ".join(shown)


def facts_html(title: str, facts: Facts) -> str:
    """A table of facts, for a notebook."""
    cell = "style='text-align: left'"
    rows = (
        f"<tr><th {cell}>{escape(name)}</th><td {cell}>{escape(format_fact(value))}</td></tr>"
        for name, value in facts.items()
        if value is not None
    )
    return f"<b>{escape(title)}</b><table>{''.join(rows)}</table>"
