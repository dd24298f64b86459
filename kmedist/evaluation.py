"""``evaluate``, whose result can write a report of itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kmedist.errors import recording_warnings
from kmedist.model_selection.cross_validation import CVResult, cross_validate
from kmedist.store.location import Location
from kmedist.store.overlap import refuse_overlap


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
        For each bag in each repeat: ``id``, ``label``, ``fold``, and the columns that ``kmedist predict`` gives.
    n_bags, n_samples, n_folds, n_repeats, classes, positive
    """

    def save_report(self, path: Any, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the result, plots, a summary of the data and any warnings."""
        # Imported here because matplotlib is slow to import.
        from kmedist.report.page import check_report_path
        from kmedist.report.score_pages import evaluation_page

        check_report_path(path, overwrite)
        refuse_overlap(Location.of(path).url, self._record.data.input_paths)
        evaluation_page(self).save(path, self._record.call, self._record.warnings)


def evaluate(
    estimator: Any,
    data: Any,
    y: Any = None,
    *,
    groups: Any = None,
    folds: int = 5,
    repeats: int = 1,
    baselines: Sequence[str] | None = None,
    positive: Any = None,
    random_state: Any = 0,
) -> Evaluation:
    """Cross-validate by bag, beside baselines.

    An SMM's embeddings or Gram matrix are computed once, which uses no labels. All else, a search included, happens
    within each fold. Groups stay in one fold, and bag weights count in the metrics.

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
    baselines : sequence of "svm_on_means" and "augmented_svm", optional
        By default the first, unless the data is embeddings or a Gram matrix. A trivial baseline is always added.
    positive : class, optional
        With two classes, the one that high scores point to: by default the one that sorts last, or, for anomalies,
        the rarer.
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
    options = {"folds": folds, "repeats": repeats, "baselines": baselines, "positive": positive}
    with recording_warnings() as warned:
        found = cross_validate(
            estimator, data, y, groups, folds, repeats, baselines, positive, random_state
        )
    arguments = [" ".join(repr(estimator).split()), "data", *["y"] * (y is not None)]
    arguments += ["groups=groups"] * (groups is not None)
    arguments += [f"{name}={value!r}" for name, value in options.items() if value is not None]
    call = f"kmedist.evaluate({', '.join(arguments)}, random_state={random_state!r})"
    return Evaluation(
        **vars(replace(found, _record=replace(found._record, call=call, warnings=warned)))
    )
