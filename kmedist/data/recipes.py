"""The record of how files were read, which results and models store so as to read more alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from kmedist.data.preprocessing import Indicate, Preprocessor

# The values of ``missing`` under which gaps are filled.
FILLING = ("impute", "indicate")
# The value of ``group`` under which no groups are looked for.
NO_GROUP = "none"


class Recipe(TypedDict, total=False):
    """How files were read, as stored in JSON. Uncommented keys are options of ``read_bags``."""

    # What makes a bag: "rows", "files" or "column".
    layout: str
    bag: str | None
    window: str
    compensate: bool
    name_pattern: str | None
    entry: str | None

    label: list[str] | None
    label_from: str
    label_key: str | None
    # The names of the label tables' files.
    label_files: list[str]
    group: str | None
    # The column that was found to name subjects, if ``group`` was not given; or ``NO_GROUP``.
    subject: str | None
    bag_weight: str | None
    keep: list[str] | None
    errors: dict[str, str] | None

    delimiter: str | None
    decimal: str | None
    encoding: str | None
    header: int | None
    names: list[str] | None
    row_names: bool
    na_values: list[str] | None
    # The number of columns, if the files had no header.
    width: int | None

    # The preprocessor: see ``preprocessor_of``.
    columns: list[str]
    weight: str | None
    missing: str | None
    transform: dict[str, str] | None
    categories: dict[str, list[str]]
    means: dict[str, float]
    dates: dict[str, str]
    # The columns whose gaps are marked, and those whose last category takes all rare values.
    indicated: list[str]
    pooled: list[str]
    # The columns that their values showed to be no measurements.
    set_aside: list[str]
    # The measurements with one value in each bag, each with any that all the bags share.
    constant: dict[str, float | str | None]
    # The root mean square of each transformed column.
    magnitudes: dict[str, float]
    # How many gaps were filled in each column that had any. Stores of version 0.1 lack it.
    imputed: dict[str, int]

    # Added after reading: the covariance of Gaussians fitted to the bags, and ordered labels.
    gaussians: str
    order: list[str]
    # The arguments of ``Bags.thin``, if the bags were thinned.
    thin: dict[str, int]


def recipe_of(result: object) -> Recipe | None:
    """The recipe of data, a result or a fitted model. Anything else has none."""
    return getattr(result, "recipe", None) or getattr(result, "recipe_", None)


def preprocessor_of(recipe: Recipe | None) -> Preprocessor | None:
    """The preprocessor that a recipe records. Data that was not read from files has neither."""
    if not recipe:
        return None
    means = recipe.get("means") or {}
    n_filled: dict[str, int | None] = {}
    if recipe.get("missing") in FILLING:
        n_filled.update(recipe["imputed"] if "imputed" in recipe else dict.fromkeys(means))
    preprocessor = Preprocessor.of(
        recipe.get("columns") or (),
        transforms=recipe.get("transform"),
        means=means,
        categories=recipe.get("categories"),
        n_filled=n_filled,
        dates=[name for name in recipe.get("dates", ()) if name in means],
        indicated=recipe.get("indicated", ()),
        pooled=recipe.get("pooled", ()),
        weight=recipe.get("weight"),
        is_compensated=recipe.get("compensate", False),
    )
    return replace(
        preprocessor,
        set_aside=frozenset(recipe.get("set_aside", ())),
        magnitudes=recipe.get("magnitudes", {}),
        constant=recipe.get("constant", {}),
    )


def recording(recipe: Recipe | None, preprocessor: Preprocessor) -> Recipe:
    """A copy of the recipe that records this preprocessor's columns and steps."""
    steps: Recipe = {
        "columns": list(preprocessor.columns),
        "transform": preprocessor.transforms or None,
        "categories": preprocessor.categories,
        "means": preprocessor.means,
    }
    recorded = recipe | steps if recipe else steps
    recorded.pop("indicated", None)
    if indicated := preprocessor.steps_of(Indicate):
        recorded["indicated"] = list(indicated)
    return recorded


def without_counts(recipe: Recipe | None) -> Recipe | None:
    """A recipe as fingerprints take it, without its counts of filled gaps and its findings.

    Those follow from the data, and a job must recognise its result of version 0.1.
    """
    if recipe is None:
        return None
    recipe = recipe.copy()
    recipe.pop("imputed", None)
    recipe.pop("subject", None)
    recipe.pop("set_aside", None)
    recipe.pop("constant", None)
    recipe.pop("magnitudes", None)
    return recipe


def joined_recipes(recipes: Sequence[Recipe | None]) -> Recipe | None:
    """The recipe of a store's first part, counting the gaps of the appended parts too."""
    first = recipes[0]
    if first is None or "imputed" not in first:
        return first
    counts = Counter[str]()
    for recipe in recipes:
        if recipe:
            counts.update(recipe.get("imputed"))
    return first | {"imputed": dict(counts)}
