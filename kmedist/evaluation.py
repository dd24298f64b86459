"""``evaluate``: cross-validation by bag, beside baselines, with a result that can report itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing

from kmedist.data import Collection, Distributions
from kmedist.data.table import Table
from kmedist.errors import check_integer, check_seed, recording_warnings
from kmedist.model_selection.confounders import warn_of_parted_replicates, warn_of_telling_sizes
from kmedist.model_selection.cross_validation import (
    CVResult,
    ForeignFitter,
    cross_predict,
    summarise,
)
from kmedist.model_selection.splits import evaluation_folds
from kmedist.models.baselines import BASELINES, baseline_names, point_machine
from kmedist.models.context import DomainContext
from kmedist.store.location import Location
from kmedist.store.overlap import refuse_overlap
from kmedist.tasks import task_of
from kmedist.tasks.targets import Label, drop_zero_weights, weights_of, with_targets
from kmedist.typing import DataLike, PathLike, Seed


class Evaluation(CVResult):
    """What ``evaluate`` found.

    Attributes
    ----------
    task : {"classification", "regression", "ranking", "anomaly"}
    metrics : dict
        The task's metrics, each the mean over the repeats.
    baselines : dict
        The same metrics on the same folds, for each baseline.
    predictions : DataFrame
        For each bag in each repeat: ``id``, ``label``, ``fold``, and the columns that
        ``kmedist predict`` gives.
    n_bags, n_samples, n_folds, n_repeats, classes, positive
    """

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the result, plots, a summary of the data and any
        warnings.
        """
        # Imported here because matplotlib is slow to import.
        from kmedist.report.page import check_report_path
        from kmedist.report.score_pages import evaluation_page

        check_report_path(path, overwrite)
        refuse_overlap(Location.of(path).url, self._record.data.input_paths)
        evaluation_page(self).save(path, self._record.call, self._record.warnings)


def evaluate(
    estimator: BaseEstimator,
    data: DataLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    folds: int = 5,
    repeats: int = 1,
    baselines: Sequence[str] | None = None,
    positive: Label | None = None,
    random_state: Seed = 0,
) -> Evaluation:
    """Cross-validate by bag, beside baselines.

    An SMM's embeddings or Gram matrix are computed once, which uses no labels. All else, a search
    included, happens within each fold. Groups stay in one fold, and bag weights count in the
    metrics.

    Parameters
    ----------
    estimator : any SMM, an SMMSearchCV, or a scikit-learn classifier or regressor
    data : Bags, Gaussians, Embeddings, Gram, list of (n_i, d) arrays, or (m, d) table
    y : array of m labels, default ``data.labels``
        For a ``OneClassSMM`` they say which bags are anomalies, and only judge it.
    groups : array of shape (m,), default ``data.groups``
        For a pipeline with a ``DomainContext``, the default is its column of groups.
    folds : int
        Lowered, with a warning, if there are too few bags or groups.
    repeats : int
        How many times to draw the folds.
    baselines : sequence of "svm_on_means", "augmented_svm" and "forest_on_summaries", optional
        By default the last for an automatic SMM and the first for any other estimator, unless the
        data is embeddings or a Gram matrix. A trivial baseline is always added.
    positive : class, optional
        With two classes, the one that high scores point to: by default the one that sorts last,
        or, for anomalies, the rarer.
    random_state : int
        Seeds the folds.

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
    with recording_warnings() as warnings:
        result = _cross_validate(
            estimator, data, y, groups, folds, repeats, baselines, positive, random_state
        )
    # The call is spelled out for the report.
    arguments = [" ".join(repr(estimator).split()), "data"]
    if y is not None:
        arguments.append("y")
    if groups is not None:
        arguments.append("groups=groups")
    options = {"folds": folds, "repeats": repeats, "baselines": baselines, "positive": positive}
    arguments += [f"{name}={value!r}" for name, value in options.items() if value is not None]
    details = replace(
        result._record,
        is_tuned=hasattr(estimator, "param_grid"),
        call=f"kmedist.evaluate({', '.join(arguments)}, random_state={random_state!r})",
        warnings=warnings,
    )
    return Evaluation(**vars(replace(result, _record=details)))


def _cross_validate(
    estimator: BaseEstimator,
    X: DataLike,
    y: ArrayLike | None,
    groups: ArrayLike | None,
    n_folds: int,
    n_repeats: int,
    baselines: Sequence[str] | None,
    positive: Label | None,
    random_state: Seed,
) -> CVResult:
    """Check ``evaluate``'s arguments, and run the estimator and baselines on the same folds."""
    task = task_of(estimator)
    seed = check_seed(random_state)
    examples = X
    context = _domain_context(estimator)
    if context is not None and not isinstance(X, Table):
        examples, _, domains = context._separate_groups(X)
        if groups is None:
            groups = domains
    all_bags = with_targets(examples, task.as_labels(y), None, groups)
    bags = drop_zero_weights(all_bags)
    scorer = task.scorer(bags, positive)
    names = baseline_names(baselines, bags, estimator, task)
    n_folds = check_integer("folds", n_folds, 2)
    n_repeats = check_integer("repeats", n_repeats)
    repeats = [evaluation_folds(scorer, n_folds, seed + repeat) for repeat in range(n_repeats)]
    warn_of_parted_replicates(bags)
    warn_of_telling_sizes(bags, scorer.labels, scorer.classes is not None)

    fitter = estimator
    if not hasattr(estimator, "_cross_fit"):
        inputs = _foreign_inputs(X, all_bags, has_context=context is not None)
        fitter = ForeignFitter(estimator, inputs, scorer)
    outputs, last_model, views = cross_predict(fitter, bags, repeats, "Cross-validating")

    machine = point_machine(estimator, task, seed)
    rivals = {}
    for name in names:
        assert isinstance(bags, Distributions)
        baseline = BASELINES[name](bags, machine, seed)
        rivals[name] = cross_predict(baseline, bags, repeats, "Baseline").outputs
    return summarise(
        task,
        scorer,
        last_model,
        outputs=outputs,
        rivals=rivals,
        repeats=repeats,
        trivial_repeats=repeats,
        views=views,
    )


def _domain_context(estimator: BaseEstimator) -> DomainContext | None:
    """The first step of a pipeline that is a ``DomainContext``, if there is one."""
    for _, step in getattr(estimator, "steps", ()):
        if isinstance(step, DomainContext):
            return step
    return None


def _foreign_inputs(X: DataLike, all_bags: Collection, has_context: bool) -> DataLike:
    """The examples that have any weight, for an estimator that is no SMM.

    It gets a plain table as the user gave it, and anything else as a collection.
    """
    has_weight = weights_of(all_bags) > 0
    inputs: DataLike
    if isinstance(X, Collection) or all_bags.sizes[has_weight].max() != 1:
        inputs = all_bags
    elif isinstance(X, Table) and not has_context:
        inputs = np.asarray(X)
    else:
        inputs = X
    return _safe_indexing(inputs, np.flatnonzero(has_weight))
