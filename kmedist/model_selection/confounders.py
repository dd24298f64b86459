"""Noticing that the bags' replicates give the answer away."""

from kmedist.data import Collection
from kmedist.errors import warn
from kmedist.readers.replicates import label_keys, parts_replicates


def warn_of_parted_replicates(data: Collection) -> None:
    """Warn if folds could separate bags that took their label from one row of a label table."""
    keys = label_keys(data.table, data.recipe)
    if keys is not None and parts_replicates(keys, data.groups):
        warn(
            "replicates-split",
            "Some bags share a row of the label table, and no group keeps them in one fold. "
            "A model can then learn to recognise the subject, which flatters held-out scores and "
            "probabilities. Name the label table's key with group= (--group) when reading, "
            "or pass groups=.",
        )
