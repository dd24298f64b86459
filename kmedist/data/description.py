"""What there is to say of data, as JSON values, as text and as HTML."""

from html import escape
from typing import Any

import numpy as np

Facts = dict[str, Any]
_MOST_LISTED = 12
_BASELINE_TITLES = {
    "svm_on_means": "SVM on the bag means",
    "augmented_svm": "SVM on drawn points",
    "random_sample_of_equal_bytes": "random, of equal bytes",
}


def data_facts(data: Any) -> Facts:
    return _of_coreset(data) if data.kind == "coreset" else _of_collection(data)


def _of_coreset(coreset: Any) -> Facts:
    return {
        "n_samples": len(coreset),
        "total_weight": float(coreset.weights.sum()),
        "columns": coreset.columns and list(coreset.columns),
        "kept": list(coreset.kept) or None,
        "kernel": settings_of(coreset.kernel),
    }


def _of_collection(data: Any) -> Facts:
    fields = {
        "n_bags": len(data),
        "n_samples": int(data.sizes.sum()),
        "n_columns": data.n_columns,
        "columns": data.columns and list(data.columns),
        "bag_sizes": {
            "min": int(data.sizes.min()),
            "median": float(np.median(data.sizes)),
            "max": int(data.sizes.max()),
        },
        "label_counts": None,
        "n_groups": None if data.groups is None else len(np.unique(data.groups)),
    }
    if data.labels is not None and data.labels.ndim == 1 and data.labels.dtype.kind != "f":
        names, counts = np.unique(data.labels, return_counts=True)
        fields["label_counts"] = (
            dict(zip(map(str, names), counts.tolist(), strict=True)) if len(names) <= 100 else None
        )
    if hasattr(data, "kernel"):
        fields |= {
            "kernel": settings_of(data.kernel),
            "features": settings_of(data.features),
            "approximation_error": data.error,
        }
    if data.kind == "gram":
        fields |= {"shape": list(data.shape), "level2": settings_of(data.level2)}
        fields |= {
            name: getattr(data.space.finish, name) for name in ("normalize", "unbiased", "trace")
        }
    return fields


def fidelity_metrics(fidelity: Facts) -> tuple[Facts, dict[str, Facts]]:
    """A summary's own figures, and those of its rivals."""
    rivals = {"random_sample": fidelity["random_sample"]}
    if equal := fidelity.get("random_sample_of_equal_bytes"):
        rivals["random_sample_of_equal_bytes"] = dict.fromkeys(fidelity["random_sample"]) | equal
    return {name: fidelity[name] for name in fidelity["random_sample"]}, rivals


def as_figure(value: float | None) -> str:
    return (
        "-"
        if value is None
        else f"{value:.3f}"
        if not value or 0.01 <= abs(value) < 1e9
        else f"{value:.2e}"
    )


def baseline_title(name: str) -> str:
    return _BASELINE_TITLES.get(name, name.replace("_", " "))


def settings_of(settings: Any) -> dict[str, Any] | None:
    return settings and {"name": settings.name, **settings.get_params()}


def as_text(value: Any) -> str:
    if isinstance(value, dict):
        return as_text(
            [
                each if name == "name" and isinstance(each, str) else f"{name}: {as_text(each)}"
                for name, each in value.items()
            ]
        )
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - _MOST_LISTED:,} more"] if len(value) > _MOST_LISTED else []
        # Commas within numbers would read as further items.
        shown = [
            as_text(each).replace(",", "" if isinstance(each, int | float) else ",")
            for each in value[:_MOST_LISTED]
        ]
        return ", ".join([*shown, *more])
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def facts_html(title: str, facts: Facts) -> str:
    """For a notebook."""
    cell = "style='text-align: left'"
    rows = (
        f"<tr><th {cell}>{escape(name)}</th><td {cell}>{escape(as_text(value))}</td></tr>"
        for name, value in facts.items()
        if value is not None
    )
    return f"<b>{escape(title)}</b><table>{''.join(rows)}</table>"
