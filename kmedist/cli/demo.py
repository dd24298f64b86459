import logging
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, Any

from kmedist.cli.command import Result
from kmedist.cli.options import Running, flag
from kmedist.cli.outputs import metrics_text
from kmedist.cli.report_flag import Report, check_report, write_report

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
    from kmedist.errors import check_seed
    from kmedist.model_selection.cross_validation import score_fitted
    from kmedist.model_selection.splits import assign_folds
    from kmedist.models.baselines import bag_means
    from kmedist.tasks.predictions import outputs_of

    check_report(report, overwrite)
    bags = _digits()
    held_out = assign_folds(bags.labels, None, 4, check_seed(seed)) == 0
    with ExitStack() as stack:
        # Another scheduler's workers may not see a folder on this machine.
        folder = (
            None
            if running.wants_cluster and not Resources.current().one_host
            else stack.enter_context(tempfile.TemporaryDirectory(prefix="kmedist-"))
        )
        if not running.wants_cluster:
            log.info("Starting a LocalCluster with two workers")
            stack.enter_context(km.connect(workers=2))
        log.info("Embedding %s", bags)
        embeddings = km.embed(
            bags[~held_out], store=folder and f"{folder}/embeddings.zarr", random_state=seed
        )
        log.info("Fitting the distributed SMM to %s", embeddings)
        model = km.SMMClassifier(solver="distributed", random_state=seed).fit(embeddings)
        log.info(
            "C = %.3g, duality gap %.1e. Predicting, and fitting the baseline",
            model.C_,
            model.duality_gap_,
        )
        means = bag_means(bags)
        svm = km.SMMClassifier(level2=None, random_state=seed).fit(means[~held_out])
        found = score_fitted(
            model, bags[held_out], None, {"svm_on_means": outputs_of(svm, means[held_out])}
        )
        heading = f"Ten digits: trained on {(~held_out).sum():,} images, tested on {held_out.sum():,} others"
        fields = {"task": found.task, "n_bags": len(bags), "n_samples": int(bags.sizes.sum())}
        fields |= {"metrics": found.metrics, "baselines": found.baselines}
        if report is not None:
            from kmedist.report.score_pages import evaluation_page

            fields |= write_report(replace(evaluation_page(found), subtitle=heading), report)
    return Result(fields, f"{heading}\n\n{metrics_text(found.metrics, found.baselines)}")


def _digits() -> Any:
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
