"""``evaluate``: cross-validation by bag, beside baselines, with a result that can report itself."""

from dataclasses import replace

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from kmedist.errors import check_integer, check_seed, recording_warnings
from kmedist.evaluation.baselines import BaselinesLike
from kmedist.evaluation.study import Study
from kmedist.model_selection.folds import PREFIT, refuse_repeats
from kmedist.model_selection.result_text import neglected_classes
from kmedist.model_selection.results import CVResult
from kmedist.model_selection.splits import CVLike
from kmedist.store.location import Location
from kmedist.store.output_files import refuse_overlap
from kmedist.tasks.targets import Label
from kmedist.typing import DataLike, PathLike, Seed


class Evaluation(CVResult):
    """What ``evaluate`` found.

    Attributes
    ----------
    task : {"classification", "regression", "ranking", "anomaly"}
    metrics : dict
        The task's metrics, each the mean over the repeats.
    intervals : dict
        Each metric's 95% interval, as (low, high), with whole groups as the units.
    baselines : dict
        The same metrics on the same folds, for each baseline.
    differences : dict
        For each baseline and metric, the model's less the baseline's, as (estimate, low, high).
    pvalue : float or None
        Of "the bags' points tell nothing of the labels, beyond the model's covariates", if there
        were permutations.
    group_metrics, group_intervals : dict or None
        With groups, the same for whole groups, each predicted by the mean of its bags. None if a
        group has several classes.
    predictions : DataFrame
        For each tested bag in each repeat: ``id``, ``label``, ``fold``, the columns that
        ``kmedist predict`` gives, and any ``group``.
    n_bags, n_samples, n_folds, n_repeats, classes, positive
    """

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the result, plots, a summary of the data and any
        warnings.
        """
        # Imported here because matplotlib is slow to import.
        from kmedist.report.evaluation_page import evaluation_page
        from kmedist.report.page import check_report_path

        check_report_path(path, overwrite)
        refuse_overlap(Location.from_path(path).url, self._record.data.input_paths)
        warnings = [*self._record.warnings, *filter(None, [neglected_classes(self)])]
        evaluation_page(self).save(path, self._record.call, warnings)


def evaluate(
    estimator: BaseEstimator,
    data: DataLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    folds: "CVLike | str" = 5,
    repeats: int = 1,
    baselines: "BaselinesLike | None" = None,
    n_permutations: int = 0,
    positive: Label | None = None,
    random_state: Seed = 0,
) -> Evaluation:
    """Cross-validate by bag, beside baselines.

    An SMM's embeddings or Gram matrix are computed once, which uses no labels. All else, a search
    included, happens within each fold. Groups stay in one fold, as do copies of a bag, and bag
    weights count in the metrics.

    Parameters
    ----------
    estimator : any SMM, an SMMSearchCV, or a scikit-learn classifier or regressor
    data : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
    y : array of m labels, default ``data.labels``
        For a ``OneClassSMM`` they say which bags are anomalies, and only judge it.
    groups : array of shape (m,), default ``data.groups``
        For a pipeline with a ``DomainContext``, the default is its column of groups.
    folds : int, splitter, name of a column, or "prefit"
        A number is lowered, with a warning, if there are too few bags or groups. Windows of time
        are held out in that many runs. Each value of a column of ``data.meta`` is left out in turn.
        "prefit" judges a fitted estimator as it is, on the bags that it was not fitted on.
    repeats : int
        How many times to draw a number of folds.
    baselines : sequence of names, or {name: estimator}, optional
        The names are "svm_on_means", "augmented_svm" and "forest_on_summaries": by default the last
        for an automatic SMM and the first for any other estimator, given the points. An estimator
        of tables gets the forest's summaries. A trivial baseline is added, and "covariates_alone"
        if the model has covariates. With "prefit", only fitted estimators can be given.
    n_permutations : int
        For ``pvalue``. Each gives whole groups one another's labels, and repeats every fit of the
        first repeat. Only bags with like covariates exchange labels, and windows keep their labels'
        persistence in time.
    positive : class, optional
        With two classes, the one that high scores point to: by default the one that sorts last,
        or, for anomalies, the rarer.
    random_state : int
        Seeds the folds and the permutations.

    Examples
    --------
    >>> import numpy as np
    >>> from kmedist import SMMClassifier
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(40) % 2
    >>> X = [rng.normal(scale=1 + label, size=(100, 2)) for label in y]
    >>> evaluate(SMMClassifier(), X, y).metrics["roc_auc"]
    1.0
    """
    n_repeats = check_integer("repeats", repeats)
    n_permutations = check_integer("n_permutations", n_permutations, 0)
    is_prefit = isinstance(folds, str) and folds == PREFIT
    with recording_warnings() as warnings:
        study = Study(estimator, data, y, groups, positive, is_prefit, check_seed(random_state))
        if is_prefit:
            refuse_repeats(n_repeats)
            result = study.judge_fitted(baselines, n_permutations)
        else:
            result = study.cross_validate(folds, n_repeats, baselines, n_permutations)
    # The call is spelled out for the report.
    arguments = [repr(estimator), "data"]
    if y is not None:
        arguments.append("y")
    if groups is not None:
        arguments.append("groups=groups")
    is_spelled = isinstance(folds, int | str) or hasattr(folds, "get_n_splits")
    arguments.append(f"folds={folds!r}" if is_spelled else "folds=folds")
    options = {
        "repeats": repeats,
        "baselines": baselines,
        "n_permutations": n_permutations or None,
        "positive": positive,
    }
    arguments += [f"{name}={value!r}" for name, value in options.items() if value is not None]
    arguments.append(f"random_state={random_state!r}")
    details = replace(
        result._record,
        fold_column=folds if isinstance(folds, str) and not is_prefit else None,
        n_permutations=n_permutations,
        is_tuned=hasattr(estimator, "param_grid") and not is_prefit,
        call=" ".join(f"kmedist.evaluate({', '.join(arguments)})".split()),
        warnings=warnings,
    )
    return Evaluation(**vars(replace(result, _record=details)))
