"""A paragraph on how a result was found, to paste into a paper.

Every paragraph has the same parts, in the past tense: the data, its preparation, the analysis, and
the software with its seed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from kmedist.comparison.confirmation import Confirmation
from kmedist.comparison.differences import Differences
from kmedist.comparison.multiple_testing import ALPHA
from kmedist.comparison.study import Study, software_versions
from kmedist.data.batches import batch_column
from kmedist.data.description import preparation_notes
from kmedist.data.recipes import Recipe, recipe_of
from kmedist.learn.evaluation.baselines import COVARIATES_ALONE
from kmedist.learn.evaluation.result import Evaluation
from kmedist.learn.model import Model
from kmedist.summary import baseline_title


def comparison_methods(result: Differences) -> str:
    """Describe a comparison: what was searched, and how its errors were controlled."""
    study = result.study
    analysis = [*_search(result), *_design(study, (result.template.recipe or {}).get("batch"))]
    analysis.append(_error_control(study, "the whole search"))
    if len(result.contrasts):
        analysis.append(
            "Each significant finding was tested between each pair of groups against the same "
            "null distribution, which allowed for the number of pairs."
        )
    if len(result.regions):
        analysis.append(_SHARES)
    return _paragraph(_cohort(study), result.template.recipe, analysis, study.versions, study.seed)


def confirmation_methods(result: Confirmation) -> str:
    """Describe the test of a comparison's findings in a second cohort."""
    study = result.study
    findings = [_counted(len(result.regions), "region")] if len(result.regions) else []
    if len(result.within):
        findings.append(f"{_counted(len(result.within), 'finding')} within {study.within}")
    analysis = [
        f"We applied the first cohort's {_joined(findings)} unchanged, and tested each "
        "one-sidedly, in the direction in which it had been found.",
        *_design(study, batch_column(result.cohort.parts[0])),
        _error_control(study, "these findings"),
        *[_SHARES] * (len(result.regions) > 0),
    ]
    recipe = result.cohort.parts[0].recipe
    return _paragraph(_cohort(study), recipe, analysis, study.versions, study.seed)


def evaluation_methods(evaluation: Evaluation) -> str:
    """Describe an evaluation: its model, its folds, its baselines and its tests."""
    details = evaluation.details
    bags = details.bags
    groups = f" from {details.n_groups:,} groups" if details.n_groups else ""
    data = (
        f"The data were {evaluation.n_bags:,} bags{groups}, with {evaluation.n_samples:,} points "
        f"in {_counted(bags.n_columns, 'column')}."
    )
    analysis = [_model(evaluation), _folds(evaluation), *_evidence(evaluation)]
    # The call ends with the seed of the folds, which is a number unless the user gave none.
    seed = re.search(r"random_state=(\d+)\)$", details.call)
    recipe = recipe_of(details.model) or bags.recipe
    return _paragraph(data, recipe, analysis, software_versions(), int(seed[1]) if seed else None)


def _paragraph(
    data: str,
    recipe: Recipe | None,
    analysis: Iterable[str],
    versions: dict[str, str],
    seed: int | None,
) -> str:
    own, *others = (f"{name} {version}" for name, version in versions.items())
    seeding = "no fixed random seed" if seed is None else f"the random seed {seed}"
    software = f"The analysis used {own} ({', '.join(others)}), with {seeding}."
    return " ".join([data, *preparation_notes(recipe), *analysis, software])


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


# Comparisons

_SHARES = "Shares are means over independent samples, with Korn–Graubard 95% intervals."


def _cohort(study: Study) -> str:
    noun = "rows" if study.are_rows else "samples"
    total = f"{sum(study.side_sizes):,} {noun}"
    if not study.are_rows:
        total += f" with {sum(study.side_rows):,} {'events' if study.are_events else 'points'}"
    if study.kind == "number":
        return f"We tested {total} for a trend along the ranks of a numeric label."
    if study.kind == "risk":
        return (
            f"We tested {total} for a trend along their log-rank scores (the martingale residuals "
            "of the Nelson–Aalen estimate), which allow for censoring."
        )
    named = zip(study.side_names, study.side_sizes, strict=True)
    sentence = f"We compared {total}: {_joined([f'{name} (n = {n:,})' for name, n in named])}."
    if len(study.side_names) > 2:
        sentence += " Each group was set against the rest"
        sentence += ", and a linear trend was tested along their order" * (study.kind == "grades")
        sentence += "."
    return sentence


def _search(result: Differences) -> Iterator[str]:
    coding = result.atlas.coding
    microclusters = result.atlas.microclusters
    tests = ["location, spread and tails"] * bool(coding.numbers)
    tests += ["shares of categories"] * bool(coding.texts)
    columns = _counted(len(coding.columns), "column")
    yield f"We tested {columns} for changes in {', and in '.join(tests)}."
    if result.study.are_events and "size" not in result.study.covariates:
        yield "The numbers of events, and the pauses between them, were tested too."
    spaces = " in the columns and in their leading principal components" * (
        len(microclusters.partitions) > 1
    )
    yield (
        f"Candidate regions were {len(microclusters):,} k-means clusters, fitted without the labels"
        f"{spaces}, and the branches of their Ward tree. Each was tested by its share of points, "
        "as were any sets of clusters that stood apart from the rest."
    )
    if len(result.within):
        yield (
            f"Each column was also tested within each of {result.within['category'].nunique()} "
            f"categories of {result.study.within} ({len(result.within):,} tests), by each "
            "sample's mean value and mean rank-based score in that category. Samples were weighted "
            "by the inverse of their variance under a random-effects model."
        )


def _design(study: Study, batch: str | None) -> Iterator[str]:
    if study.permuted:
        yield study.permuted.replace("Groups", "Subjects").replace("The bags", "The samples")
    if batch in study.covariates:
        yield f"Labels were permuted only within the batches of {batch!r}."
    if covariates := [name for name in study.covariates if name != batch]:
        yield (
            f"We adjusted for {_joined(covariates)} by regression, and permuted labels only "
            "among samples with like covariates."
        )
    if study.is_thinned:
        yield "Larger samples were thinned at random, to match the groups' numbers of points."


def _error_control(study: Study, family: str) -> str:
    return (
        f"The family-wise error rate over {family} was held at {ALPHA:.0%} by the max-T method of "
        f"Westfall and Young, with {study.n_permutations:,} permutations of the labels. All "
        "p-values are adjusted."
    )


# Evaluations


def _model(evaluation: Evaluation) -> str:
    details = evaluation.details
    model = details.model
    if details.views is not None:
        kind = "a stack of support measure machines on several kernel mean embeddings of each bag"
        sentence = f"The model was {kind} ({type(model).__name__})"
    else:
        sentence = f"The model was {' '.join(repr(model).split())}"
    if COVARIATES_ALONE in evaluation.baselines and isinstance(model, Model):
        names = details.model.covariate_names
        sentence += f", with the covariate{'s' * (len(names) > 1)} {_joined(names)}"
    if details.is_tuned:
        sentence += ", whose settings were chosen within each training set"
    return f"{sentence}."


def _folds(evaluation: Evaluation) -> str:
    details = evaluation.details
    count = evaluation.n_folds
    if details.is_prefit:
        return "It had been fitted beforehand, and was applied unchanged."
    if details.is_forward:
        return f"It was tested forward in time, in {_counted(count, 'fold')}."
    if details.fold_column is not None:
        method = f"leaving out each of {count:,} values of {details.fold_column} in turn"
    elif len(details.rows) < evaluation.n_bags * evaluation.n_repeats:
        method = _counted(count, "given split")
    else:
        method = f"{count}-fold cross-validation"
    if evaluation.n_repeats > 1:
        method += f", repeated {evaluation.n_repeats} times"
    return f"It was assessed by {method}{', with each group kept whole' * bool(details.n_groups)}."


def _evidence(evaluation: Evaluation) -> Iterator[str]:
    details = evaluation.details
    metrics = details.outcome.metrics.items()
    titles = [metric.title for key, metric in metrics if evaluation.metrics.get(key) is not None]
    units = "bags" if details.jackknife.groups is None else "groups of related bags"
    if titles:
        yield f"We report {_joined(titles)}, with 95% jackknife intervals over {units}."
    if evaluation.baselines:
        names = [baseline_title(name) for name in evaluation.baselines]
        yield f"The baselines ({'; '.join(names)}) were scored on the same held-out bags."
    if evaluation.pvalue is not None:
        subject = "The p-value"
        permuted = "the labels" if details.n_groups is None else "whole groups' labels"
        if COVARIATES_ALONE in evaluation.baselines:
            subject += ", which is for what the points add to the covariates,"
            permuted += " among bags with like covariates"
        if batch := batch_column(details.bags):
            permuted += f", within the batches of {batch!r}"
        yield f"{subject} came from {details.n_permutations:,} permutations of {permuted}."
