"""Opening new data for a stored model, whose label table may be keyed unlike the first."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from kmedist.cli.options import Reading
from kmedist.errors import KeyMismatchError, LabelKeyError

if TYPE_CHECKING:
    from kmedist.models.base import Model


Opened = TypeVar("Opened")


def open_cohort(
    source: str, reading: Reading, model: "Model", opener: Callable[..., Opened]
) -> Opened:
    """Open data as the model's was, with as much of its name pattern and key as fits.

    ``opener`` is ``open_data`` or the like.
    """
    *attempts, last = _readings(reading, model)
    for attempt in attempts:
        with suppress(KeyMismatchError, LabelKeyError):
            return opener(source, attempt, model)
    return opener(source, last, model)


def _readings(reading: Reading, model: "Model") -> list[Reading]:
    """The flags, completed from the model's recipe less and less."""
    from kmedist.read.bag_names import NamePattern
    from kmedist.read.earlier import carried_for
    from kmedist.read.names import Names

    recipe = model.recipe_ or {}
    pattern = recipe.get("name_pattern")
    key = recipe.get("label_key") if reading.label_table else None
    fields = Names(NamePattern(pattern).fields if pattern else ())
    if not reading.label_table and not fields.find_all(carried_for(model)):
        pattern = None
    pattern = reading.name_pattern or pattern
    key = reading.label_key or key
    field = reading.label_key or (key and key.partition("=")[0])
    choices = [
        (pattern, key),
        (pattern, field),
        (pattern, reading.label_key),
        (reading.name_pattern, key),
        (reading.name_pattern, reading.label_key),
    ]
    return [
        replace(reading, name_pattern=name_pattern, label_key=label_key)
        for name_pattern, label_key in dict.fromkeys(choices)
    ]
