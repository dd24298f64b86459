"""The record of how files were read, which results and models store so as to read more alike."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from itertools import chain
from typing import Protocol, TypedDict, cast, runtime_checkable

from kmedist.data.alignment import Alignment, StoredAlignment
from kmedist.data.preprocessing import (
    Calendar,
    Code,
    ColumnFindings,
    Impute,
    Indicate,
    OneHot,
    Preprocessor,
    Step,
    Transform,
)
from kmedist.data.timing import Timing
from kmedist.store.upgrade import filled_gap_counts

# The values of ``missing`` under which gaps are filled.
FILLING = ("impute", "indicate")
# The value of ``group`` under which no groups are looked for.
NO_GROUP = "none"


class Recipe(TypedDict, total=False):
    """How files were read, in the form in which it is stored as JSON.

    A key without a comment is the option of that name, which ``ReadOptions`` describes.
    ``preprocessor_of`` makes objects of the fitted steps, and ``recording`` writes them back.
    """

    bag: str | None
    window: str
    time: str
    name_pattern: str | None
    label: list[str] | None
    # With an event, ``label`` lists the column of times and then this one.
    event: str
    label_from: str
    label_key: str | None
    group: str | None
    bag_weight: str | None
    weight: str | None
    keep: list[str] | None
    errors: dict[str, str] | None
    missing: str | None
    na_values: list[str] | None
    entry: str | None
    delimiter: str | None
    decimal: str | None
    encoding: str | None
    header: int | None
    names: list[str] | None
    row_names: bool

    # What makes a bag: "rows", "files" or "column".
    layout: str
    # The names of the label tables' files.
    label_files: list[str]
    # The column that was found to name subjects, if ``group`` was not given; or ``NO_GROUP``.
    subject: str | None
    # The number of columns, if the files had no header.
    width: int | None
    # Whether ``missing`` was left to its default, under which no row is ever dropped.
    keeps_rows: bool
    # Whether the values of FCS files are compensated.
    compensate: bool
    # False if the gains of FCS files were not applied to their logarithmic channels.
    log_gains: bool
    # The format of each column of dates, which may be empty.
    dates: dict[str, str]
    # The same for the label table's columns.
    label_dates: dict[str, str]
    # The columns of ``bag`` that were taken from the label table.
    looked_up: list[str]
    # Whether ``cutoff`` was "none".
    passes_over_dates: bool
    # The measurements of each table, if the rows came from several.
    tables: dict[str, list[str]]

    # Of events. The first two are those of ``Timing``, and the zone is that of the times.
    lookback: float | None
    origin: float | None
    time_zone: str
    # What further tables call the column of times.
    other_times: list[str]
    # The columns of ``meta`` that have each bag's cut-off, and its entity if that recurs.
    cutoff: str
    entity: str
    # Only a log has these: each text column's commonest words, and the columns that were asked for.
    coded: dict[str, list[str]]
    named: list[str]
    # The facts in a log's ``meta`` that only some of an entity's rows gave, at times now unknown.
    untimed: list[str]
    # The columns that a log lacks since they were empty.
    blank: list[str]

    # The measurements, and by column their fitted steps.
    columns: list[str]
    transform: dict[str, str] | None
    categories: dict[str, list[str]]
    means: dict[str, float]
    # The columns whose gaps are marked, and those whose last category takes all rare values.
    indicated: list[str]
    pooled: list[str]
    # How many gaps were filled in each column that had any. It is absent if they were not counted.
    imputed: dict[str, int]

    # See ``ColumnFindings``.
    set_aside: list[str]
    magnitudes: dict[str, float]
    constant: dict[str, float | str | None]
    empty: list[str]
    pooled_unasked: list[str]
    with_gaps: list[str]
    lacking: list[str]

    # The column of batches, and how they were aligned.
    batch: str
    alignment: StoredAlignment
    # Added after reading: the covariance of Gaussians fitted to the bags, and ordered labels.
    gaussians: str
    order: list[str]
    # The arguments of ``Bags.thin``, if the bags were thinned.
    thin: dict[str, int]


@runtime_checkable
class HasRecipe(Protocol):
    """Data or a result, which has a recipe if it came from the reader."""

    recipe: Recipe | None


@runtime_checkable
class HasFittedRecipe(Protocol):
    """A fitted model, which has the recipe of its training data."""

    recipe_: Recipe | None


def recipe_of(result: object) -> Recipe | None:
    """Return the recipe of data, a result or a fitted model. Anything else has none."""
    if isinstance(result, HasRecipe):
        return result.recipe
    return result.recipe_ if isinstance(result, HasFittedRecipe) else None


def preprocessor_of(recipe: Recipe | None) -> Preprocessor | None:
    """Make the preprocessor that a recipe records. Data that was not read has neither."""
    if not recipe:
        return None
    means = recipe.get("means") or {}
    steps: list[Step] = [Transform(*item) for item in (recipe.get("transform") or {}).items()]
    if "time" not in recipe:
        # A column that only made windows has a format too, but no mean.
        steps += [Calendar(name) for name in recipe.get("dates", ()) if name in means]
    steps += map(Indicate, recipe.get("indicated", ()))
    n_filled = filled_gap_counts(recipe) if recipe.get("missing") in FILLING else {}
    steps += [Impute(name, mean, n_filled.get(name, 0)) for name, mean in means.items()]
    for name, words in (recipe.get("categories") or {}).items():
        steps.append(OneHot(name, tuple(words), name in recipe.get("pooled", ())))
    steps += [Code(name, tuple(words)) for name, words in recipe.get("coded", {}).items()]
    findings = ColumnFindings(
        set_aside=frozenset(recipe.get("set_aside", ())),
        magnitudes=recipe.get("magnitudes", {}),
        constant=recipe.get("constant", {}),
        empty=frozenset(recipe.get("empty", ())),
        pooled_unasked=frozenset(recipe.get("pooled_unasked", ())),
        with_gaps=frozenset(recipe["with_gaps"]) if "with_gaps" in recipe else None,
        lacking=frozenset(recipe.get("lacking", ())),
    )
    columns = tuple(recipe.get("columns") or ())
    return Preprocessor(
        columns,
        tuple(steps),
        weight=recipe.get("weight"),
        is_compensated=bool(recipe.get("compensate")),
        findings=findings,
        # A log has times, and not yet ages.
        timing=None if "coded" in recipe else timing_of(recipe),
        tables=recipe.get("tables", {}),
        alignment=alignment_of(recipe),
    )


def alignment_of(recipe: Recipe) -> Alignment | None:
    stored = recipe.get("alignment")
    return None if stored is None else Alignment(recipe["batch"], stored["identity"], stored)


def timing_of(recipe: Recipe) -> Timing | None:
    """Make the timing that a recipe records, if it is one of events."""
    if "time" not in recipe:
        return None
    dates = tuple(recipe.get("dates", ()))
    return Timing(recipe["time"], dates, recipe.get("lookback"), recipe.get("origin"))


def recording(recipe: Recipe | None, preprocessor: Preprocessor) -> Recipe:
    """Copy a recipe, and write a preprocessor's columns, steps and findings into the copy."""
    findings = preprocessor.findings
    always: dict[str, object] = {
        "columns": list(preprocessor.columns),
        "transform": preprocessor.transforms or None,
        "categories": preprocessor.categories,
        "means": preprocessor.means,
    }
    if findings.with_gaps is not None:
        always["with_gaps"] = sorted(findings.with_gaps)
    if_any = {
        "indicated": list(preprocessor.steps_of(Indicate)),
        "pooled": preprocessor.pooled,
        "set_aside": sorted(findings.set_aside),
        "magnitudes": dict(findings.magnitudes),
        "constant": dict(findings.constant),
        "empty": sorted(findings.empty),
        "pooled_unasked": sorted(findings.pooled_unasked),
        "lacking": sorted(findings.lacking),
        "tables": dict(preprocessor.tables),
    }
    others = {key: value for key, value in (recipe or {}).items() if key not in if_any}
    if preprocessor.timing is not None:
        always |= {"lookback": preprocessor.timing.lookback, "origin": preprocessor.timing.origin}
        others.pop("coded", None)
    return cast(Recipe, others | always | {key: value for key, value in if_any.items() if value})


def joined_recipes(recipes: Sequence[Recipe | None]) -> Recipe | None:
    """Return the recipe of a store's first part, with the later parts' gaps, words and batches."""
    first = recipes[0]
    if first is not None and "coded" in first:
        parts = [recipe["coded"] for recipe in recipes if recipe]
        words = {
            name: chain.from_iterable([part[name] for part in parts]) for name in first["coded"]
        }
        first = first | {"coded": {name: list(dict.fromkeys(own)) for name, own in words.items()}}
        untimed = {name for recipe in recipes if recipe for name in recipe.get("untimed", ())}
        first["untimed"] = sorted(untimed)
    if first is not None and "alignment" in first:
        alignment = first["alignment"].copy()
        moves = [recipe["alignment"]["batches"] for recipe in recipes if recipe]
        alignment["batches"] = dict(ChainMap(*moves))
        first = first | {"alignment": alignment}
    if first is None or "imputed" not in first:
        return first
    counts = Counter[str]()
    for recipe in recipes:
        if recipe:
            counts.update(recipe.get("imputed"))
    return first | {"imputed": dict(counts)}
