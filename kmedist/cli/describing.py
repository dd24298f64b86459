"""What the commands say about data and models."""

from typing import Any

from kmedist.cli.outputs import metrics_text
from kmedist.cli.running import Result

_MOST_LISTED = 12


def describe(thing: Any, path: str | None) -> Result:
    fields = {"path": path, "kind": thing.kind} | {"model": _model, "coreset": _coreset}.get(thing.kind, _data)(thing)
    if report := getattr(thing, "fidelity", None):
        fields["model_params"] = getattr(thing, "made_for", None) and thing.made_for["params"]
    width = max(map(len, fields))
    lines = [f"{name:{width}}  {_text(value)}" for name, value in fields.items() if value is not None]
    if report:
        return Result(fields | {"fidelity": report}, "\n".join([*lines, "", _fidelity_text(report)]))
    return Result(fields, "\n".join(lines))


def _fidelity_text(report: dict[str, Any]) -> str:
    heading = (
        f"{report['n_rows']:,} rows became {report['n_kept']:,}: {report['compression_rows']:,.1f}× fewer, in "
        f"{report['compression_bytes']:,.1f}× fewer bytes. The MMD is {report['mmd_kind'].replace('bound', 'a bound')}."
    )
    rivals = {"random_sample": report["random_sample"]}
    if equal := report.get("random_sample_of_equal_bytes"):
        rivals["random, of equal bytes"] = dict.fromkeys(report["random_sample"]) | equal
    return f"{heading}\n{metrics_text({name: report[name] for name in report['random_sample']}, rivals, 'squashed')}"


def _coreset(coreset: Any) -> dict[str, Any]:
    return {
        "n_samples": len(coreset),
        "total_weight": float(coreset.weights.sum()),
        "columns": coreset.columns and list(coreset.columns),
        "kept": list(coreset.kept) or None,
        "kernel": settings_of(coreset.kernel),
    }


def _data(data: Any) -> dict[str, Any]:
    import numpy as np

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
        fields["label_counts"] = dict(zip(map(str, names), counts.tolist(), strict=True)) if len(names) <= 100 else None
    if hasattr(data, "kernel"):
        fields |= {
            "kernel": settings_of(data.kernel),
            "features": settings_of(data.features),
            "approximation_error": data.error,
        }
    if data.kind == "gram":
        fields |= {"shape": list(data.shape), "level2": settings_of(data.level2)}
        fields |= {name: getattr(data.space.finish, name) for name in ("normalize", "unbiased", "trace")}
    return fields


def _model(model: Any) -> dict[str, Any]:
    search, model = model, getattr(model, "best_estimator_", model)
    fields = {
        "estimator": type(model).__name__,
        "task": getattr(model, "task", None),
        "classes": model.classes_.tolist() if hasattr(model, "classes_") else None,
        "outputs": list(model.outputs_) if hasattr(model, "outputs_") else None,
        "columns": model.space_.columns and list(model.space_.columns),
        "kernel": settings_of(model.kernel_),
        "features": settings_of(model.features_),
        "approximation_error": getattr(model, "error_", None),
    }
    if hasattr(model, "solver_"):
        fields |= {
            "level2": settings_of(model.level2_),
            "level2_error": model.level2_error_,
            "loss": model.loss,
            "C": model.C_,
            "solver": model.solver_,
            "duality_gap": model.duality_gap_ if model.duality_gap_ < float("inf") else None,
            "n_iter": model.n_iter_,
        }
    if hasattr(model, "predict_distribution"):
        fields |= {
            "task": "conditional",
            "level2": settings_of(model.level2_),
            "regularization": model.regularization_,
            "detrend": model.detrend_,
            "bandwidth": model._machine.bandwidths.tolist(),
        }
    if search is not model:
        tried = search.cv_results_["params"]
        scales = {name: value for name, value in tried[search.best_index_].items() if name.endswith("_scale")}
        fields["search"] = {"n_trials": len(tried), "best_score": search.best_score_, **scales}
    return fields


def settings_of(settings: Any) -> dict[str, Any] | None:
    return settings and {"name": settings.name, **settings.get_params()}


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return _text(
            [
                each if name == "name" and isinstance(each, str) else f"{name}: {_text(each)}"
                for name, each in value.items()
            ]
        )
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - _MOST_LISTED:,} more"] if len(value) > _MOST_LISTED else []
        return ", ".join([*map(_text, value[:_MOST_LISTED]), *more])
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
