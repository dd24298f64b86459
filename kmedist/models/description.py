"""What there is to say of a fitted model, as JSON values."""

from typing import Any

from kmedist.data.description import Facts, settings_of


def model_facts(model: Any) -> Facts:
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
            "level2_error": model.level2_error_,
            "regularization": model.regularization_,
            "detrend": model.detrend_,
            "bandwidth": model._machine.bandwidths.tolist(),
        }
    if search is not model:
        tried = search.cv_results_["params"]
        scales = {
            name: value
            for name, value in tried[search.best_index_].items()
            if name.endswith("_scale")
        }
        fields["search"] = {"n_trials": len(tried), "best_score": search.best_score_, **scales}
    return fields
