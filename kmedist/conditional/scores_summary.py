"""A conditional model's scores on held-out rows, in words."""

from kmedist.summary import Facts, Metric, Scoreboard, Summary

METRICS = {
    "pinball_loss": Metric("pinball loss", -1, "the error of 19 quantiles; lower is better"),
    "rmse": Metric("RMSE", -1, "root mean square error"),
    "coverage_90": Metric("coverage", 0, "of the 90% intervals, so it should be near 0.9"),
    "width_90": Metric("width", 0, "of the 90% intervals"),
    "unbounded_90": Metric("share unbounded", 0, "of the 90% intervals: infinite for far rows"),
}


def summarize_conditional_scores(
    metrics: Facts, baselines: dict[str, Facts], n_rows: int, n_responses: int
) -> Summary:
    """Set a model's ``metrics`` on ``n_rows`` held-out rows beside those of its baselines."""
    scores = Scoreboard("model", METRICS, metrics, baselines)
    background = [
        "The baseline, the marginal distribution, is that of all the responses, whatever the input."
    ]
    if n_responses > 1:
        background.append(
            "Each figure is the mean over the responses, so those with large units dominate all "
            "but the coverage."
        )
    return Summary(
        "Conditional distributions",
        f"judged on {n_rows:,} rows",
        verdict=scores.verdict(),
        tables=[scores.table()],
        background=background,
        fields={"n_test": n_rows, "metrics": metrics, "baselines": baselines},
    )
