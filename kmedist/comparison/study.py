"""What a result says of how it was found, in plain values that can be saved."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Self

from kmedist.comparison.cohort import Cohort
from kmedist.comparison.design import PermutationDesign
from kmedist.comparison.labelling import Kind
from kmedist.comparison.sides import PreparedSides
from kmedist.data import Bags
from kmedist.errors import KmedistWarning, listing
from kmedist.learn.labels import known_labels
from kmedist.summary import format_fact

# Reasons for leaving a column out that are the user's own.
_INTENDED = ("excluded", "not chosen", "kept", "in obs")
# Pooling bags leaves a few over, which is not worth a note.
_NEARLY_ALL = 0.95
_LIBRARIES = {"NumPy": "numpy", "SciPy": "scipy", "scikit-learn": "scikit-learn"}


@dataclass(frozen=True)
class Study:
    """The cohort and the settings of a comparison, or of its confirmation.

    Attributes
    ----------
    kind, side_names, side_sizes, side_rows, are_rows, covariates
        As in ``Cohort``.
    within : str or None
        The column of categories within which the columns were tested.
    permuted : str
        What the permutations did, as a sentence, unless they simply shuffled the labels.
    notes : list of str
        What a reader should know before relying on the result.
    call, warnings
        The call that made the result, and each warning's message and code.
    """

    kind: Kind
    side_names: list[str]
    side_sizes: list[int]
    side_rows: list[int]
    are_rows: bool
    are_events: bool
    covariates: list[str]
    within: str | None
    n_permutations: int
    seed: int
    least_pvalue: float
    is_thinned: bool
    permuted: str
    notes: list[str]
    versions: dict[str, str]
    call: str
    warnings: list[list[str]]

    @classmethod
    def from_design(
        cls,
        cohort: Cohort,
        design: PermutationDesign,
        *,
        within: str | None,
        n_permutations: int,
        seed: int,
        is_thinned: bool,
        notes: list[str],
        call: str,
        warnings: Sequence[KmedistWarning],
    ) -> Self:
        return cls(
            kind=cohort.kind,
            side_names=cohort.side_names,
            side_sizes=cohort.side_sizes,
            side_rows=cohort.side_rows,
            are_rows=bool(cohort.are_rows),
            are_events=bool(cohort.events),
            covariates=list(cohort.covariates),
            within=within,
            n_permutations=n_permutations,
            seed=seed,
            least_pvalue=design.least_pvalue,
            is_thinned=is_thinned,
            permuted=_permuted(cohort, design),
            notes=notes,
            versions=software_versions(),
            call=call,
            warnings=[[str(warning), warning.code] for warning in warnings],
        )

    @property
    def noun(self) -> str:
        """What ``side_sizes`` counts."""
        return "rows" if self.are_rows else "bags"

    @property
    def warned(self) -> list[KmedistWarning]:
        return [KmedistWarning(*each) for each in self.warnings]


def software_versions() -> dict[str, str]:
    """Give the versions of kmedist, and of what its numbers rest on."""
    own = {"kmedist": metadata.version("kmedist"), "Python": platform.python_version()}
    return own | {name: metadata.version(package) for name, package in _LIBRARIES.items()}


def design_notes(
    cohort: Cohort,
    design: PermutationDesign,
    prepared: PreparedSides,
    n_tested_points: int,
    is_thinned: bool,
    has_regions: bool,
) -> list[str]:
    """List what a reader should know about the sides, and about how they were compared."""
    notes = [*_on_sides(cohort, prepared), *_on_counts(cohort), *prepared.notes]
    notes += _on_adjustment(cohort, design, has_regions)
    n_points = cohort.sizes.sum()
    if is_thinned and n_tested_points == n_points:
        # Counts and Gaussians keep their rows.
        notes.append(
            "To keep the sides alike in size, the tests saw the larger bags as smaller samples. "
            "Regions' shares are of all."
        )
    elif is_thinned or n_tested_points < _NEARLY_ALL * n_points:
        notes.append(
            f"To keep the sides alike in size, the tests used {n_tested_points:,} of "
            f"the {n_points:,} points. Regions' shares are of all."
        )
    unused = [f"{name} ({why})" for name, why in prepared.left_out.items() if why not in _INTENDED]
    if unused:
        notes.append(f"Not compared: {format_fact(unused)}.")
    return notes


def _on_sides(cohort: Cohort, prepared: PreparedSides) -> Iterator[str]:
    """Yield the notes on what the sides are, and on what counts as independent."""
    if prepared.subject is not None:
        yield (
            f"No value of {prepared.subject!r} is on both sides, so each is taken for a subject, "
            "whose rows are a group. --group none takes the rows as independent."
        )
    elif cohort.are_rows and cohort.groups.max() + 1 == len(cohort):
        yield (
            "Rows count as independent. If they come in clumps, such as days, make each a bag "
            "(--bag) to ask whether the sides differ by more than the clumps do."
        )
    if len(cohort.parts) == 2:
        if len(set(prepared.sources)) > 1:
            named = zip(cohort.side_names, prepared.sources, strict=True)
            yield from (f"The {side} is {source}." for side, source in named if source)
        return
    labels = known_labels(cohort.parts[0]).ravel()
    if cohort.kind == "risk":
        yield (
            f"The tests are of trend along the bags' log-rank scores, from "
            f"{labels['event'].sum():,} events. The sides are the halves of those scores."
        )
    elif cohort.kind == "number":
        lower = labels[cohort.sides == 0]
        yield (
            f"The lower side has the labels up to {lower.max():g} ({len(lower):,} of them), and "
            f"the upper the other {len(labels) - len(lower):,}."
        )
    elif cohort.kind == "grades":
        order = " < ".join(cohort.side_names)
        yield f"Each side is set against the rest, and a trend is tested along {order}."


def _on_counts(cohort: Cohort) -> Iterator[str]:
    """Yield a note on the sides' numbers of rows, and on whether those were tested."""
    named = zip(cohort.side_names, cohort.side_rows, strict=True)
    rows = "Rows: " + ", ".join(f"{count:,} in {name}" for name, count in named) + "."
    if cohort.events and "size" not in cohort.covariates:
        yield f"{rows} Their number, and the pauses between them, are part of the test."
    elif cohort.events:
        yield f"{rows} Their number and their pauses are no part of the test."
    elif len(cohort.parts) == 2 and isinstance(cohort.parts[0], Bags):
        flags = "--time and --bag" if cohort.are_rows else "--time"
        yield f"{rows} Their number is no part of the test. For events, it is with {flags}."


def _permuted(cohort: Cohort, design: PermutationDesign) -> str:
    if design.is_in_time:
        return "The bags are windows of series, so labels were permuted in long runs of time."
    if any(len(level.rows) > len(level.strata) for level in design.levels):
        return "Groups were compared with one another, and with themselves where labels vary."
    if design.n_paired:
        return "Groups that lie on several sides were compared with themselves."
    return "Groups were permuted whole." if cohort.groups.max() + 1 < len(cohort) else ""


def _on_adjustment(cohort: Cohort, design: PermutationDesign, has_regions: bool) -> Iterator[str]:
    """Yield the notes on what was permuted, and on what was adjusted for."""
    if permuted := _permuted(cohort, design):
        yield permuted
    if len(cohort.covariates.columns):
        yield f"Tests and columns' values are adjusted for {listing(cohort.covariates)}."
    if design.idle_share:
        yield (
            f"About {design.idle_share:.0%} of the data tell the tests nothing: they have no "
            "counterpart on another side, of the same group or with like covariates."
        )
    if design.is_adjusted and has_regions:
        yield "Regions' shares are not adjusted, so they may disagree with the tests."
