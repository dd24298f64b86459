"""What a reader should know about how a comparison was made."""

from collections.abc import Iterator

import numpy as np

from kmedist.comparison.inputs import Inputs
from kmedist.comparison.region_search import MOST_REGIONS
from kmedist.comparison.search import Search
from kmedist.errors import listing
from kmedist.summary import format_fact
from kmedist.tasks.targets import single_output

# Reasons for leaving a column out that are the user's own.
_INTENDED = ("excluded", "not chosen", "kept", "in obs")
# Pooling bags leaves a few over, which is not worth a note.
_NEARLY_ALL = 0.95


def design_notes(search: Search, inputs: Inputs) -> list[str]:
    notes = ["Every p-value is adjusted for the whole search."]
    notes += _on_sides(search, inputs)
    notes += _on_adjustment(search)
    n_points = search.cohort.sizes.sum()
    if search.is_thinned and search.n_tested_points == n_points:
        # Counts and Gaussians keep their rows.
        notes.append(
            "To keep the sides alike in size, the tests saw the larger bags as smaller samples. "
            "Regions' shares are of all."
        )
    elif search.is_thinned or search.n_tested_points < _NEARLY_ALL * n_points:
        notes.append(
            f"To keep the sides alike in size, the tests used {search.n_tested_points:,} of "
            f"the {n_points:,} points. Regions' shares are of all."
        )
    if len(search.regions) == MOST_REGIONS:
        notes.append(f"Only the {MOST_REGIONS} strongest regions are listed.")
    unused = [f"{name} ({why})" for name, why in inputs.left_out.items() if why not in _INTENDED]
    if unused:
        notes.append(f"Not compared: {format_fact(unused)}.")
    return notes


def _on_sides(search: Search, inputs: Inputs) -> Iterator[str]:
    cohort = search.cohort
    if inputs.subject is not None:
        yield (
            f"No value of {inputs.subject!r} is on both sides, so each is taken for a subject, "
            "whose rows are a group. --group none takes the rows as independent."
        )
    elif cohort.are_rows and cohort.groups.max() + 1 == len(cohort):
        yield (
            "Rows count as independent. If they come in clumps, such as days, make each a bag "
            "(--bag) to ask whether the sides differ by more than the clumps do."
        )
    if len(cohort.parts) == 2:
        if len(set(inputs.sources)) > 1:
            named = zip(cohort.side_names, inputs.sources, strict=True)
            yield from (f"The {side} is {source}." for side, source in named if source)
        return
    assert cohort.parts[0].labels is not None
    labels = single_output(cohort.parts[0].labels)
    if cohort.ranks is not None:
        lower = labels[cohort.sides == 0]
        yield (
            f"The lower side has the labels up to {lower.max():g} ({len(lower):,} of them), and "
            f"the upper the other {len(labels) - len(lower):,}."
        )
    elif len(cohort.side_names) > 2 and np.issubdtype(labels.dtype, np.number):
        yield "The label has few whole numbers, so each is a class, and their order plays no part."


def _on_adjustment(search: Search) -> Iterator[str]:
    cohort = search.cohort
    design = search.design
    if design.is_in_time:
        yield "The bags are windows of series, so labels were permuted in long runs of time."
    elif any(len(level.rows) > len(level.strata) for level in design.levels):
        yield "Groups were compared with one another, and with themselves where labels vary."
    elif design.n_paired:
        yield "Groups that have several labels were compared with themselves."
        yield "Groups that have several labels were compared with themselves."
    elif cohort.groups.max() + 1 < len(cohort):
        yield "Groups were permuted whole."
    if len(cohort.covariates.columns):
        yield f"Tests and columns' values are adjusted for {listing(cohort.covariates)}."
    if design.idle_share:
        yield (
            f"About {design.idle_share:.0%} of the data tell the tests nothing: they have no "
            "counterpart on another side, of the same group or with like covariates."
        )
    if design.is_adjusted and len(search.regions):
        yield "Regions' shares are as observed in all the data, so can lean against the tests."
