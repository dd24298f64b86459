"""What there is to say of a fitted model, as JSON values."""

from sklearn.base import BaseEstimator

from kmedist.data.description import settings_of
from kmedist.embedding.space_fitting import asks_for_views
from kmedist.summary import Facts
from kmedist.tasks.outputs import final_model


def model_facts(model: BaseEstimator) -> Facts:
    """What a fit chose and reached. A search is described by its best estimator."""
    final = final_model(model)
    columns = final.space_.columns
    facts = {
        "estimator": type(final).__name__,
        "task": getattr(final, "task", None),
        "classes": final.classes_.tolist() if hasattr(final, "classes_") else None,
        "outputs": list(final.outputs_) if hasattr(final, "outputs_") else None,
        "columns": None if columns is None else list(columns),
        "kernel": settings_of(final.kernel_),
        "features": settings_of(final.features_),
        "approximation_error": getattr(final, "error_", None),
    }
    if asks_for_views(final.features_):
        # Views have several kernels, and approximate none.
        facts |= {"kernel": None, "approximation_error": None}
    if getattr(final, "_holds_training_rows", False):
        facts["holds"] = "training rows, for the exact kernel: share it only as you would the data"
    if covariates := getattr(final, "_covariates", None):
        facts["covariates"] = covariates.names
    if hasattr(final, "solver_"):
        facts |= _machine_facts(final)
    if hasattr(final, "predict_distribution"):
        facts |= _conditional_facts(final)
    if final is not model:
        facts["search"] = _search_facts(model)
    return facts


def _machine_facts(model: BaseEstimator) -> Facts:
    return {
        "level2": settings_of(model.level2_),
        "level2_error": model.level2_error_,
        "loss": model.loss,
        "C": model.C_,
        "solver": model.solver_,
        # JSON has no infinity.
        "duality_gap": model.duality_gap_ if model.duality_gap_ < float("inf") else None,
        "n_iter": model.n_iter_,
    }


def _conditional_facts(model: BaseEstimator) -> Facts:
    return {
        "task": "conditional",
        "level2": settings_of(model.level2_),
        "level2_error": model.level2_error_,
        "regularization": model.regularization_,
        "detrend": model.detrend_,
        "bandwidth": model._machine.bandwidths.tolist(),
    }


def _search_facts(search: BaseEstimator) -> Facts:
    settings = search.cv_results_["params"]
    best = settings[search.best_index_]
    scales = {name: value for name, value in best.items() if name.endswith("_scale")}
    return {"n_trials": len(settings), "best_score": search.best_score_, **scales}
