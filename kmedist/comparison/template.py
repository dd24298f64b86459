"""How the compared data was read, so that new data can be read and coded alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.event_sides import events_like, needed_columns
from kmedist.comparison.sides import Side, is_read, keeping, open_like
from kmedist.data import Bags
from kmedist.data.events import Events
from kmedist.data.preprocessing import Preprocessor
from kmedist.data.recipes import Recipe, preprocessor_of
from kmedist.data.space import Examples, conform
from kmedist.data.stored_events import log_recipe
from kmedist.read.options import OPTIONS, ReadOptions

# The options that say where labels are. Unlike the others, ``like=`` does not repeat them.
_LABELLING = ("label", "event", "group", "name_pattern")


@dataclass(frozen=True, eq=False)
class Template:
    """The compared points' ``columns`` and ``recipe``, without any of the points.

    Events also have the recipe of their log, and the columns that a new log must have.
    """

    columns: tuple[str, ...] | None
    n_columns: int
    recipe: Recipe | None
    log_recipe: Recipe | None = None
    needed: Sequence[str] = ()

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        first = cohort.parts[0]
        if not cohort.events:
            return cls(first.columns, first.n_columns, first.recipe)
        # Of two logs, one may lack a column that was empty.
        widest = max(cohort.events, key=lambda part: part.log.n_columns)
        needed = needed_columns(cohort.events)
        return cls(first.columns, first.n_columns, first.recipe, log_recipe(widest), needed)

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> Self:
        template = cls(**described)
        return replace(template, columns=template.columns and tuple(template.columns))

    @property
    def preprocessor(self) -> Preprocessor | None:
        return preprocessor_of(self.recipe)

    def open(
        self, data: Any, covariates: Sequence[str] = (), options: ReadOptions | None = None
    ) -> Side:
        """Open new data as the compared data was read."""
        like = Bags(np.zeros((1, self.n_columns)), [0, 1], columns=self.columns)
        like.recipe = self.log_recipe or self.recipe
        return open_like(data, like, covariates, options or ReadOptions())

    def open_cohort(
        self,
        sources: Sequence[Any],
        covariates: Sequence[str],
        within: str | None,
        options: ReadOptions,
    ) -> list[Side]:
        """Open a second cohort's one source or two, with labels and categories where they were."""
        recipe: dict[str, Any] = dict(self.recipe or {})
        if within in recipe.get("columns", ()):
            within = None
        names = [*_LABELLING, "label_key"] if options.label_table is not None else _LABELLING
        earlier = {name: recipe[name] for name in names if name in OPTIONS and recipe.get(name)}
        # As in a comparison, a cut-off of the form A,B gives each source its own.
        cutoffs = re.split(r",(?! )", options.cutoff or "")
        sides = []
        for i, source in enumerate(sources):
            own = replace(options, cutoff=cutoffs[i]) if len(cutoffs) == 2 else options
            if not is_read(source):
                own = replace(own, **(earlier | own.given()))
            sides.append(self.open(source, covariates, keeping(within, own, [source])))
        return sides

    def conform(self, data: Examples) -> Examples:
        """Give open data the compared columns."""
        if self.log_recipe is None or not isinstance(data, Events):
            return conform(data, self)
        assert self.preprocessor is not None
        return events_like(data, self.preprocessor, list(self.needed))  # type: ignore[return-value]
