"""`kmedist demo`: a whole job on data that comes with scikit-learn."""

import logging
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from kmedist.cli.connection import wants_cluster
from kmedist.cli.options import Report, Running, flag
from kmedist.cli.outputs import Result, metrics_text
from kmedist.cli.reports import check_report, write_report
from kmedist.errors import check_seed

if TYPE_CHECKING:
    import numpy as np

    from kmedist.data import Bags
    from kmedist.model_selection.cross_validation import CVResult

log = logging.getLogger("kmedist")


def demo(
    running: Running,
    seed: Annotated[int, flag("The seed of every random choice.", metavar="N")] = 0,
    report: Report = None,
    overwrite: Annotated[bool, flag("Replace the report.", "--overwrite")] = False,
) -> Result:
    """Classify handwritten digits as weighted clouds of pixels, on a local cluster."""
    import kmedist as km
    from kmedist.cluster.planning import Resources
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
            store = f"{folder}/embeddings.zarr"
        if not has_cluster:
            log.info("Starting a LocalCluster with two workers")
            stack.enter_context(km.connect(workers=2))
        result = _fit_and_score(bags, held_out, store, seed)
        fields = {
            "task": result.task,
            "n_bags": len(bags),
            "n_samples": int(bags.sizes.sum()),
            "metrics": result.metrics,
            "baselines": result.baselines,
        }
        if report is not None:
            from kmedist.report.score_pages import evaluation_page

            fields |= write_report(replace(evaluation_page(result), subtitle=heading), report)
    return Result(fields, f"{heading}\n\n{metrics_text(result.metrics, result.baselines)}")


def _digits() -> "Bags":
    """Each image is a bag of its inked pixels' positions, weighted by the ink."""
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
    """Fit an SMM and an SVM on the bag means, and score both on the bags that are held out."""
    import kmedist as km
    from kmedist.model_selection.cross_validation import score_fitted
    from kmedist.models.baselines import bag_means
    from kmedist.tasks.outputs import outputs_of

    log.info("Embedding %s", bags)
    embeddings = km.embed(bags[~held_out], store=store, random_state=seed)
    log.info("Fitting the distributed SMM to %s", embeddings)
    model = km.SMMClassifier(solver="distributed", random_state=seed).fit(embeddings)
    log.info(
        "C = %.3g, duality gap %.1e. Predicting, and fitting the baseline",
        model.C_,
        model.duality_gap_,
    )
    means = bag_means(bags)
    svm = km.SMMClassifier(level2=None, random_state=seed).fit(means[~held_out])
    baselines = {"svm_on_means": outputs_of(svm, means[held_out])}
    return score_fitted(model, bags[held_out], None, baselines)
