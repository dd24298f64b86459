"""`kmedist demo`: a whole job on data that comes with scikit-learn."""

import logging
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.options import Report, Running, flag
from kmedist.cli.outputs import Result, check_report, write_report
from kmedist.cli.running import wants_cluster
from kmedist.errors import check_seed, withholding_warnings

if TYPE_CHECKING:
    import numpy as np

    from kmedist.data import Bags
    from kmedist.model_selection.results import CVResult

log = logging.getLogger("kmedist")


def demo(
    running: Running,
    seed: Annotated[int, flag("The seed of every random choice.", metavar="N")] = 0,
    report: Report = None,
    overwrite: Annotated[bool, flag("Replace the report.", "--overwrite")] = False,
) -> Result:
    """Classify handwritten digits as weighted clouds of pixels, on a local cluster."""
    import kmedist as km
    from kmedist.compute.planning import Resources
    from kmedist.evaluation.summaries import summarize_evaluation
    from kmedist.model_selection.splits import assign_folds
    from kmedist.tasks.targets import known_labels

    check_report(report, overwrite)
    bags = _digits()
    held_out = assign_folds(known_labels(bags), None, 4, check_seed(seed)) == 0
    heading = (
        f"Ten digits: trained on {(~held_out).sum():,} images, tested on {held_out.sum():,} others"
    )
    has_cluster = wants_cluster(running)
    with ExitStack() as stack:
        store = None
        # Another scheduler's workers may not see a folder on this machine.
        if not has_cluster or Resources.current().one_host:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kmedist-"))
            store = f"{folder}/views.zarr"
        if not has_cluster:
            log.info("Starting a LocalCluster with two workers")
            stack.enter_context(km.connect(workers=2))
        result = _fit_and_score(bags, held_out, store, seed)
        fields: dict[str, Any] = {"n_bags": len(bags), "n_samples": int(bags.sizes.sum())}
        if report is not None:
            from kmedist.report.evaluation_page import evaluation_page

            fields |= write_report(replace(evaluation_page(result), subtitle=heading), report)
    summary = replace(summarize_evaluation(result), subtitle=heading)
    return Result.from_summary(summary, **fields)


def _digits() -> "Bags":
    """Make each image a bag of its inked pixels' positions, weighted by the ink."""
    import numpy as np
    from sklearn.datasets import load_digits

    import kmedist as km

    digits = load_digits()
    return km.Bags.from_arrays(
        [np.argwhere(image) for image in digits.images],
        weights=[image[image > 0] for image in digits.images],
        columns=["row", "column"],
        labels=digits.target,
    )


def _fit_and_score(
    bags: "Bags", held_out: "np.ndarray", store: str | None, seed: int
) -> "CVResult":
    """Fit the automatic SMM and its baselines, and score them on the bags that are held out."""
    import numpy as np
    from sklearn.utils import _safe_indexing

    import kmedist as km
    from kmedist.evaluation.baselines import BASELINES, point_machine
    from kmedist.model_selection.cross_validation import BaselineSetting
    from kmedist.model_selection.prefit import predict_cohort
    from kmedist.model_selection.results import summarise
    from kmedist.tasks import CLASSIFICATION
    from kmedist.tasks.outputs import outputs_of

    log.info("Embedding %s", bags)
    views = km.embed(bags[~held_out], features="views", store=store, random_state=seed)
    log.info("Fitting the automatic SMM to their views")
    # A digit's amount of ink is no accident of sampling, so bag size may tell its label.
    with withholding_warnings():
        model = km.AutoSMMClassifier(random_state=seed).fit(views)
    log.info("Fitting the baselines, and predicting")
    setting = BaselineSetting(bags, point_machine(model, CLASSIFICATION, seed), None, seed)
    baselines = {}
    for name in ("forest_on_summaries", "svm_on_means"):
        baseline = BASELINES[name](setting)
        [(_, fitted, inputs)] = baseline._cross_fit(bags, [np.flatnonzero(~held_out)], lambda: None)
        baselines[name] = outputs_of(fitted, _safe_indexing(inputs, np.flatnonzero(held_out)))
    scorer = CLASSIFICATION.scorer_for(model, bags[held_out], None)
    predicted = predict_cohort(model, scorer.data, scorer, baselines)
    return summarise(CLASSIFICATION, scorer, predicted, is_prefit=True)
