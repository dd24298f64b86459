"""`kmedist demo`: a whole job on data that comes with scikit-learn."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.options import Report, Running, flag
from kmedist.cli.outputs import Result, check_report, write_report
from kmedist.cli.running import wants_cluster
from kmedist.errors import check_seed

if TYPE_CHECKING:
    from kmedist.data import Bags

log = logging.getLogger("kmedist")


def demo(
    running: Running,
    seed: Annotated[int, flag("The seed of every random choice.", metavar="N")] = 0,
    report: Report = None,
    overwrite: Annotated[bool, flag("Replace the report.", "--overwrite")] = False,
) -> Result:
    """Classify handwritten digits as weighted clouds of pixels, on a local cluster."""
    import kmedist as km
    from kmedist.learn.labels import known_labels
    from kmedist.learn.splits.folds import assign_folds

    check_report(report, overwrite)
    bags = _digits()
    held_out = assign_folds(known_labels(bags), None, 4, check_seed(seed)) == 0
    heading = (
        f"Ten digits: trained on {(~held_out).sum():,} images, tested on {held_out.sum():,} others"
    )
    with ExitStack() as stack:
        if not wants_cluster(running):
            log.info("Starting a LocalCluster with two workers")
            stack.enter_context(km.connect(workers=2))
        log.info("Fitting the automatic SMM and its baselines to %s", bags)
        result = km.evaluate(
            km.AutoSMMClassifier(random_state=seed),
            bags,
            folds=[(~held_out, held_out)],
            baselines=["forest_on_summaries", "svm_on_means"],
            random_state=seed,
        )
        fields: dict[str, Any] = {}
        if report is not None:
            from kmedist.report.evaluation_page import evaluation_page

            fields |= write_report(replace(evaluation_page(result), subtitle=heading), report)
    summary = replace(result.summarize(), subtitle=heading)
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
