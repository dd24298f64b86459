"""All that stores of earlier formats need. No other module knows of any format but the newest.

Every ``Generation`` shows its attributes through ``upgrade_attributes``, as they would be written
today. Stored models keep their behaviour, so a default here is what the earlier program did,
which may not be today's default. Arrays that an earlier model lacks have no default: its reader
takes them as optional.
"""

from collections.abc import Mapping
from typing import Any

# Formats 1 and 2 mark the names of estimators that the first release would have misread.
_REVISED = ", revision 2"

# The column of ``meta`` in which formats 1 and 2 say which row of a label table a bag matched.
LABEL_KEY_COLUMN = "label_table_key"

# The refusal of ``novelty`` by a model that has no arrays named ``novelty_*``.
REFIT_FOR_NOVELTY = (
    "This model was stored by version 0.1.0, which kept no description of the training bags. "
    "It must be refitted for novelty: fit it again, and save it under a new name."
)


def upgrade_attributes(written: dict[str, Any]) -> dict[str, Any]:
    """Return a generation's attributes with today's names, and defaults for those it lacks."""
    attributes = dict(written)
    recipe = attributes.get("recipe")
    if recipe and "layout" in recipe and not recipe.get("missing"):
        # Up to format 3, gaps were refused by default, and a recipe left that unsaid.
        attributes["recipe"] = recipe | {"missing": "refuse"}
    if attributes.get("kind") == "model":
        attributes = _upgrade_model(attributes)
    elif attributes.get("kind") == "coreset":
        attributes.setdefault("n_rows_used", attributes["n_rows"])
    return attributes


def _upgrade_model(attributes: dict[str, Any]) -> dict[str, Any]:
    upgraded = {"size_limit": None} | _without_revisions(attributes)
    if "stack" in upgraded:
        upgraded.setdefault("further_members", [])
        # A basis that names no kind is the kernel at the landmarks of a view.
        upgraded["stack"] = [
            basis
            if "kind" in basis
            else basis | {"kind": "landmarks", "arrays": {"landmarks": f"stack_{basis['view']}"}}
            for basis in upgraded["stack"]
        ]
    if "covariates" in upgraded:
        upgraded.setdefault("covariate_pairs", [])
    if "conditional" in upgraded:
        # Before format 3, far queries got the same intervals as any others.
        upgraded["conditional"] = {"doubts_far_queries": False} | upgraded["conditional"]
    return upgraded


def _without_revisions(value: Any) -> Any:
    """Strip the mark from every estimator's name, those within a search's parameters included."""
    if not isinstance(value, dict):
        return value
    stripped = {key: _without_revisions(member) for key, member in value.items()}
    if isinstance(stripped.get("estimator"), str):
        stripped["estimator"] = stripped["estimator"].removesuffix(_REVISED)
    return stripped


def filled_gap_counts(recipe: Mapping[str, Any]) -> dict[str, int | None]:
    """Count the gaps that a recipe filled in each column. None means that the count is unknown.

    Format 1 has no counts, so any column with a mean may have had gaps.
    """
    if "imputed" in recipe:
        return dict(recipe["imputed"])
    return dict.fromkeys(recipe.get("means") or ())


def is_early_recipe(recipe: Mapping[str, Any]) -> bool:
    """Tell whether a recipe is of format 1 or 2.

    Those looked for no subjects, and read only an FCS file's first data set.
    """
    return "layout" in recipe and "subject" not in recipe
