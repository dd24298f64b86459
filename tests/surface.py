"""The public names and flags. `python -m tests.surface` rewrites docs/reference.md from them."""

import dataclasses
import inspect
import re

import typer

import kmedist as km
from kmedist.cli import app, options
from kmedist.comparison.confirmation import Confirmation
from kmedist.comparison.differences import Differences
from kmedist.comparison.two_sample import TwoSampleResult
from kmedist.conditional.distributions import ConditionalDistributions
from kmedist.data.table import Table
from kmedist.learn.evaluation.result import Evaluation
from kmedist.learn.explain.explanation import Explanation
from kmedist.read.options import OPTIONS
from tests.reference import ROOT

REFERENCE = ROOT / "docs" / "reference.md"
_OF_BAGS = "ids labels groups bag_weights meta shape sizes columns save"
_OF_SMMS = "fit predict explain novelty save kernel_ features_ level2_ error_ level2_error_ coef_ intercept_ solver_ n_iter_ "
_OF_SMMS += "objective_ duality_gap_ duality_gaps_"
_OF_AUTOMATIC = "fit predict explain novelty score save views_"
MEMBERS = {
    km.Bags: f"from_arrays from_counts thin samples offsets weights weight_totals kept summary fidelity {_OF_BAGS}",
    km.Gaussians: f"from_bags means covariances model_params summary fidelity {_OF_BAGS}",
    km.Embeddings: f"values kernel features error {_OF_BAGS}",
    km.Gram: f"values kernel level2 features error self_kernels column_ids column_self_kernels {_OF_BAGS}",
    km.Coreset: "points indices weights labels groups strata kept columns shape n_rows kernel fidelity to_frame save",
    km.Kernel: "__call__ fit",
    km.RBF: "from_gamma",
    km.AutoSMMClassifier: f"{_OF_AUTOMATIC} decision_function predict_proba classes_",
    km.AutoSMMRegressor: f"{_OF_AUTOMATIC} predict_interval outputs_",
    km.AutoSMMSurvival: f"{_OF_AUTOMATIC} predict_survival",
    km.AutoSMMRanker: _OF_AUTOMATIC,
    km.AutoOneClassSMM: "fit predict explain novelty save views_ decision_function score_samples",
    km.SMMClassifier: f"{_OF_SMMS} decision_function predict_proba score C_ classes_",
    km.SMMRegressor: f"{_OF_SMMS} predict_interval score C_ outputs_",
    km.SMMRanker: f"{_OF_SMMS} score C_",
    km.OneClassSMM: f"{_OF_SMMS} decision_function score_samples offset_",
    km.SMMSearchCV: "fit predict predict_proba predict_interval decision_function explain novelty score save best_estimator_ "
    "best_params_ best_score_ best_index_ cv_results_ n_splits_",
    km.MeanEmbedding: "fit transform save kernel_ features_ error_",
    km.DomainContext: "fit transform get_feature_names_out save n_components_",
    km.ConditionalEmbedding: "fit predict predict_distribution score save kernel_ features_ level2_ regularization_ "
    "detrend_ bandwidth_ error_ level2_error_ outputs_",
    km.KmedistError: "code retryable",
    km.KmedistWarning: "code",
    Evaluation: "save_report task metrics intervals baselines differences pvalue group_metrics group_intervals "
    "predictions n_bags n_samples n_folds n_repeats classes positive",
    Differences: "pvalue columns regions composition within contrasts changed_columns changed_within "
    "n_permutations assign confirm save save_report",
    Confirmation: "regions composition within n_permutations save_report",
    Table: "values columns labels groups weights kept summary shape",
    TwoSampleResult: "statistic pvalue method n_permutations kernel",
    Explanation: "points bags by_column columns linearised neutral",
    ConditionalDistributions: "mean var cov moment expect probability cdf pdf quantile interval sample weights "
    "diagnostics outputs",
}
# Only jobs make these.
UNNAMED = (
    Table,
    TwoSampleResult,
    Differences,
    Confirmation,
    Evaluation,
    Explanation,
    ConditionalDistributions,
)
RESULTS = (km.Embeddings, km.Gram, km.Coreset, km.KmedistError, *UNNAMED)
SECTIONS = {
    "Data": "Bags Gaussians Embeddings Gram Coreset read_bags read_gaussians read_table load to_anndata",
    "Kernels and feature maps": "RBF Laplacian LaplacianL1 Matern Linear Polynomial Kernel RandomFeatures Nystrom",
    "Jobs": "embed gram mmd two_sample_test compare bag_map evaluate squash_rows merge_coresets squash_bags squash_supervised connect",
    "Estimators": "AutoSMMClassifier AutoSMMRegressor AutoSMMSurvival AutoSMMRanker AutoOneClassSMM "
    "SMMClassifier SMMRegressor SMMRanker OneClassSMM SMMSearchCV ConditionalEmbedding MeanEmbedding DomainContext",
    "Errors": "KmedistError KmedistWarning",
}
GROUPS = {
    "reading": options.ReadOptions,
    "kernel": options.Embedding,
    "model": options.Modelling,
    "running": options.Running,
}


def parameters(function):
    if function in RESULTS:
        return None
    own = [each for name, each in inspect.signature(function).parameters.items() if name != "self"]
    return [each.replace(annotation=each.empty) for each in own]


def call(name, function):
    return name if (own := parameters(function)) is None else f"{name}{inspect.Signature(own)}"


def members(kind):
    """Each one's name, and the function if it is a method."""
    found = {name: getattr(kind, name, None) for name in MEMBERS.get(kind, "").split()}
    return {name: each if callable(each) else None for name, each in found.items()}


def sections():
    found = {
        title: {name: getattr(km, name) for name in names.split()}
        for title, names in SECTIONS.items()
    }
    found["What jobs and methods return"] = {each.__name__: each for each in UNNAMED}
    return found | {"Plots": {f"plot.{name}": getattr(km.plot, name) for name in km.plot.__all__}}


def commands():
    return typer.main.get_command(app).commands


def summary(thing):
    return (
        " ".join(inspect.getdoc(thing).split("\n\n")[0].split())
        .replace("``", "`")
        .replace("|", r"\|")
    )


def flag_table(flags):
    rows = []
    for each in flags:
        is_argument = not each.opts[0].startswith("-")
        spelling = (
            each.name.upper() if is_argument else ", ".join([*each.opts, *each.secondary_opts])
        )
        spelling += "" if is_argument or each.is_flag else f" {each.metavar}"
        default = (
            ""
            if each.default in (None, False, True) and type(each.default) is not int
            else each.default
        )
        text = re.sub(
            r"\[default: (.*)\]", r"Default: \1.", each.help
        ) + f" Default: {default}." * (default != "")
        rows.append(
            f"| `{spelling}` | {text} |".replace("|", r"\|")
            .replace(r"\| ", "| ")
            .replace(r" \|", " |")
        )
    return ["| | |", "|---|---|", *rows, ""] if rows else []


def reference():
    lines = ["# Reference", "", "`help(NAME)` has each name's parameters, shapes and an example."]
    lines += ["This page is generated, by `python -m tests.surface`.", ""]
    for title, things in sections().items():
        lines += [f"## {title}", ""]
        for name, thing in things.items():
            own = [f"`{call(key, each) if each else key}`" for key, each in members(thing).items()]
            lines += [
                f"**`{call(name, thing)}`**  ",
                summary(thing) + f" It has {', '.join(own)}." * bool(own),
                "",
            ]
    shared = {
        title: [each.name for each in dataclasses.fields(kind)] for title, kind in GROUPS.items()
    }
    shared["reading"] = list(OPTIONS)
    shared["model"] = [name for name in shared["model"] if name not in shared["kernel"]]
    flags = {}
    lines += ["## Commands", ""]
    for name, command in commands().items():
        own = {each.name: each for each in command.params if not getattr(each, "hidden", False)}
        groups = [title for title, names in shared.items() if own.keys() >= set(names)]
        flags |= {title: [own.pop(each) for each in shared[title]] for title in groups}
        links = ", ".join(f"[{title}](#{title}-flags)" for title in groups)
        lines += [
            f"### kmedist {name}",
            "",
            f"{' '.join(command.help.split())} Shared flags: {links}.",
            "",
        ]
        lines += flag_table(own.values())
    for title in GROUPS:
        lines += [f"### {title.capitalize()} flags", "", *flag_table(flags[title])]
    return "\n".join(lines)


if __name__ == "__main__":
    REFERENCE.write_text(reference())
