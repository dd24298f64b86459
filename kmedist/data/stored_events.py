"""Events in a store: their log, as bags that can be appended to, and any bags that were cut."""

from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from kmedist.data.bag_table import BagTable, Header
from kmedist.data.bags import Bags
from kmedist.data.event_facts import facts_as_of
from kmedist.data.events import Events
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe
from kmedist.errors import OptionError
from kmedist.hashing import fingerprint
from kmedist.store.generation import Generation

_PREFIX = "cut_"
# The keys of the events' recipe that say how they were cut and labelled, which a log's may lack.
_CUTTING_KEYS = (
    "lookback",
    "cutoff",
    "entity",
    "label",
    "event",
    "label_key",
    "label_dates",
    "group",
    "subject",
    "bag_weight",
)


class _LogWithBags(Bags):
    """A log that stores, beside its own table, that of the bags which were cut from it."""

    events: Events

    def header(self, prefix: str = "") -> Header:
        attributes, arrays = super().header(prefix)
        events = self.events
        cut_attributes, cut_arrays = events.table.header(_PREFIX)
        # An entity goes by its id, since one that has no rows yet may get some.
        cut_arrays[f"{_PREFIX}entities"] = (entity_ids(events), (f"{_PREFIX}bag",))
        if events.cutoffs is not None:
            cut_arrays[f"{_PREFIX}cutoffs"] = (events.cutoffs, (f"{_PREFIX}bag",))
        return attributes | cut_attributes, arrays | cut_arrays

    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint(), self.events.fingerprint())


def entity_ids(events: Events) -> np.ndarray:
    """Give the id of each bag's entity. Unless an entity has several bags, it is the bag's own."""
    name = (events.recipe or {}).get("entity")
    return events.meta[name].to_numpy(object) if name else events.ids


def log_recipe(events: Events) -> Recipe:
    """Give the recipe of the events' log, with how the bags were cut from it."""
    cutting = {key: value for key, value in (events.recipe or {}).items() if key in _CUTTING_KEYS}
    return cast(Recipe, {**(events.log.recipe or {}), **cutting})


def uncut_recipe(recipe: Recipe) -> Recipe:
    """Copy a stored log's recipe, without the columns that only its stored bags have."""
    return cast(
        Recipe, {key: value for key, value in recipe.items() if key not in ("cutoff", "entity")}
    )


def storable(events: Events, append: bool) -> Bags:
    """Give the bags that store these events: the log of their entities, with all its rows."""
    events.require_bags()
    known = np.unique(events.entities[events.entities >= 0])
    log = events.log if len(known) == len(events.log) else events.log.take(known)
    recipe = log_recipe(events)
    if events.cutoffs is None and np.array_equal(events.entities, known):
        log = log.with_table(events.table)
        log.recipe = recipe
        return log
    if append:
        raise OptionError(
            "Appending adds rows to a store of events. Leave out the cutoff and the label table "
            "here, and give them to the job that reads the store."
        )
    stored = _LogWithBags.__new__(_LogWithBags)
    vars(stored).update(vars(log), stored=None, events=events, recipe=recipe)
    stored.table = replace(log.table, input_paths=events.input_paths)
    return stored


def is_log(data: object) -> bool:
    return isinstance(data, Bags) and "coded" in (data.recipe or {})


def stored_events(log: Bags, stored: Generation, like: Preprocessor | None = None) -> Events:
    """Cut the bags that a store was written with, from its log and any rows appended since."""
    first = stored.lineage[0]
    assert log.recipe is not None
    recipe = log.recipe
    if f"{_PREFIX}ids" not in first.arrays:
        entities = np.arange(len(log))
        table = log.table.with_meta(facts_as_of(log, entities, None))
        return Events.from_log(log, table, entities, None, recipe, like)
    ids = first.arrays[f"{_PREFIX}entities"].read()
    cutoffs = first.arrays.get(f"{_PREFIX}cutoffs")
    return Events.from_log(
        log,
        BagTable.from_store(first, _PREFIX),
        pd.Index(log.ids).get_indexer(ids),
        None if cutoffs is None else cutoffs.read(),
        recipe,
        like,
    )
