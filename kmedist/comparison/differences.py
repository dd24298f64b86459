"""``compare``, and its result: the columns and the regions in which distributions differ."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from kmedist.comparison.coding import TextColumn
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.confirmation import Confirmation, retest
from kmedist.comparison.multiple_testing import ALPHA
from kmedist.comparison.region_search import MAX_REGIONS
from kmedist.comparison.regions import Atlas, Condition
from kmedist.comparison.search import SearchRecord, search
from kmedist.comparison.sides import PreparedSides, as_one_bag, prepare_sides
from kmedist.comparison.storing import atlas_header, read_atlas, read_tables, tables_header
from kmedist.comparison.study import Study, design_notes
from kmedist.comparison.template import Template
from kmedist.comparison.wording import summarize_differences
from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.bag_table import Header
from kmedist.data.collection import inputs_of
from kmedist.data.copies import NO_DIGEST, content_digests
from kmedist.data.covariates import covariate_names
from kmedist.data.events import Events
from kmedist.data.kept_columns import trace_points
from kmedist.data.table import Table
from kmedist.errors import (
    DataError,
    OptionError,
    check_integer,
    check_seed,
    listing,
    recording_warnings,
)
from kmedist.hashing import fingerprint
from kmedist.read.options import ReadOptions
from kmedist.store.generation import Generation
from kmedist.store.writer import StoreWriter
from kmedist.summary import Summary
from kmedist.typing import DataLike, PathLike, Seed

_TABLES = ("columns", "regions", "composition", "within", "contrasts")
# Smaller bags may be alike by chance, and so are not recognised in a second cohort.
_MIN_RECOGNISED_ROWS = 10
_MAX_DIGESTS = 2**18


@dataclass(eq=False, repr=False)
class Differences:
    """What ``compare`` found. Every p-value is adjusted for the whole search.

    The *sides* are the classes; "first" and "second"; "lower" and "upper", the halves of a
    numeric label; or "low risk" and "high risk". The tables begin with the strongest.

    Attributes
    ----------
    pvalue : float
        Of "the sides do not differ at all".
    columns : DataFrame
        For each ``column``: the ``measure`` that changed most, such as its median or its share
        missing; that measure's ``value`` on one ``side`` and on the ``rest``, in the column's own
        units; their difference, ``effect``; and ``pvalue``. Events also have rows for the
        "number of rows" and the "pause between rows".
    regions : DataFrame
        For each of up to eight significant populations: its number, ``region``; its ``rule``; its
        ``markers``, the columns that set it apart most; the
        ``side`` that has "more" or "less" of it, as ``direction`` says; each side's
        ``share_<side>``, with the 95% interval ``ci_low_<side>`` to ``ci_high_<side>``;
        ``rule_precision``, the share of the rule's points that lie in the region; ``rule_recall``,
        the share of the region that meets the rule; and ``pvalue``.
    composition : DataFrame
        For each ``region``, each ``category`` of a kept ``column`` that makes up 5% of it or more:
        its ``share`` of the region, its ``share_of_all`` the points, and its ``recall``, which is
        how much of the category lies in the region.
    within : DataFrame
        With ``within=``, what ``columns`` has, for each ``category`` and each column that varies in
        it. ``direction`` says whether the side is "higher" or "lower", and ``n_units`` counts the
        bags or groups that have the category.
    contrasts : DataFrame
        With more than two sides, for each significant ``finding`` and each pair of sides: whether
        its ``measure`` is "higher" or "lower" on one ``side`` than ``against`` the other, and
        ``pvalue``. Ordered grades also have a row whose side is "trend".
    n_permutations : int
    """

    kind: ClassVar[str] = "comparison"

    pvalue: float
    columns: pd.DataFrame
    regions: pd.DataFrame
    composition: pd.DataFrame
    within: pd.DataFrame
    contrasts: pd.DataFrame
    # The rest is for the package's own summaries, plots and exports.
    study: Study
    template: Template
    atlas: Atlas
    rules: list[list[Condition]]
    input_paths: tuple[str, ...]
    # A result that was loaded has no search, and only hashes of its bags.
    _search: SearchRecord | None = None
    _digests: np.ndarray | None = None

    @property
    def n_permutations(self) -> int:
        return self.study.n_permutations

    @property
    def has_points(self) -> bool:
        """Whether the compared data is at hand, which it is not once the result is loaded."""
        return self._search is not None

    @property
    def search(self) -> SearchRecord:
        if self._search is None:
            raise DataError(
                "A saved comparison holds no points or bags, and this needs them. Use the result "
                "of compare itself, or give the points to assign."
            )
        return self._search

    @property
    def changed_columns(self) -> pd.DataFrame:
        """The rows of ``columns`` that are significant."""
        return self.columns[self.columns["pvalue"] <= ALPHA]

    @property
    def changed_within(self) -> pd.DataFrame:
        """The rows of ``within`` that are significant."""
        return self.within[self.within["pvalue"] <= ALPHA]

    def assign(self, X: DataLike) -> pd.DataFrame:
        """Give the ``region`` of each point of ``X``, or 0 for none.

        The rows of a pandas frame keep their order and index, and other points come bag by bag.
        Beside the region are the bag's ``id`` and the ``point``'s position there, any ``file`` and
        ``row`` (from 1), and any kept columns. A table has no ``id``. Events give only the rows
        that are in a bag.
        """
        side = self.template.open(X)
        bags = as_one_bag(side) if isinstance(side, Table) else side
        conformed = self.template.conform(bags)
        if isinstance(conformed, Events):
            bags = conformed
        numbers = self.atlas.assign_points(conformed)
        self._unassign_new_words(bags, numbers)
        table = trace_points(conformed, None, {"region": numbers})
        if isinstance(conformed, Events):
            table = table[np.repeat(conformed.counts > 0, conformed.sizes)].reset_index(drop=True)
        if isinstance(X, pd.DataFrame | pd.Series) and "row" in table:
            table = table.sort_values("row")
            table.index = X.index[table["row"].to_numpy() - 1]
        return table.drop(columns="id") if isinstance(side, Table) else table

    def _unassign_new_words(self, bags: Distributions, numbers: np.ndarray) -> None:
        """Take points out of the regions of missing text, in place, if they do have a word there.

        A word that neither side had is coded as a gap, though it is none.
        """
        if bags.preprocessor is None or bags.columns is None:
            return
        columns = self.atlas.coding.columns
        for number, conditions in enumerate(self.rules, 1):
            for condition in conditions:
                column = columns[condition.column]
                if condition.number == 0 and isinstance(column, TextColumn):
                    outputs = bags.preprocessor.outputs_of(column.name)
                    positions = [bags.columns.index(name) for name in outputs]
                    has_word = compute(bags.gather("samples")[:, positions].any(axis=1))
                    numbers[has_word & (numbers == number)] = 0

    def confirm(
        self,
        data: DataLike,
        other: "DataLike | None" = None,
        *,
        covariates: str | Sequence[str] | None = None,
        n_permutations: int = 999,
        random_state: Seed = 0,
    ) -> Confirmation:
        """Test the regions, and the findings ``within`` categories, unchanged on a second cohort.

        The arguments are those of ``compare``, and the data must have the same sides. Files and
        frames are read as the first cohort was. ``covariates`` are by default the comparison's,
        and ``[]`` gives none. Bags that were in the comparison are refused.
        """
        if self.regions.empty and self.changed_within.empty:
            raise DataError(
                "The comparison found no region, and nothing within a category, so there is "
                "nothing to confirm. Use compare to search the new cohort."
            )
        n_permutations = check_integer("n_permutations", n_permutations)
        seed = check_seed(random_state)
        names = self.study.covariates if covariates is None else covariate_names(covariates)
        within = self.study.within
        with recording_warnings() as warnings:
            sources = [data] if other is None else [data, other]
            first, *second = self.open_cohort(sources, names, ReadOptions())
            prepared = prepare_sides(first, next(iter(second), None), names)
            sides = [self.template.conform(side) for side in prepared.sides]
            cohort = Cohort.from_sides(sides, names, (self.study.kind, self.study.side_names))
            self._refuse_compared_bags(cohort)
            found = retest(
                cohort, self.atlas, self.regions, self.changed_within, within, n_permutations, seed
            )
        notes = [
            "Each finding was tested only in its own direction, and the p-values are adjusted for "
            "the findings' number."
        ]
        has_regions = len(self.regions) > 0
        notes += design_notes(
            cohort, found.design, prepared, found.n_tested_points, found.is_thinned, has_regions
        )
        study = Study.from_design(
            cohort,
            found.design,
            within=within,
            n_permutations=n_permutations,
            seed=seed,
            is_thinned=found.is_thinned,
            notes=notes,
            call=_spelled_call("result.confirm", other, names, None, n_permutations, seed),
            warnings=warnings,
        )
        return Confirmation(
            found.regions,
            found.composition,
            found.within,
            n_permutations,
            study,
            cohort,
            found.shares,
        )

    def open_cohort(
        self, sources: Sequence[DataLike], covariates: Sequence[str], options: ReadOptions
    ) -> list[Distributions | Table]:
        """Open a second cohort's one source or two, with the columns that ``confirm`` needs."""
        within = self.study.within if len(self.changed_within) else None
        return self.template.open_cohort(sources, covariates, within, options)

    def _refuse_compared_bags(self, cohort: Cohort) -> None:
        """Refuse bags that helped to choose the findings, and so would confirm them by right."""
        if not len(self._compared_digests()):
            return
        is_seen = np.isin(_digests_of(cohort), self._compared_digests())
        if is_seen.any():
            raise DataError(
                f"{is_seen.sum():,} of these bags, such as {listing(cohort.ids[is_seen], 3)}, were "
                "in the comparison, so they cannot confirm it. Give only new ones."
            )

    def _compared_digests(self) -> np.ndarray:
        """Hash the compared bags, which takes a pass over them the first time."""
        if self._digests is None:
            digests = np.setdiff1d(_digests_of(self.search.cohort), [NO_DIGEST])
            self._digests = digests[:_MAX_DIGESTS]
        return self._digests

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the tables and the regions as a Zarr store, for ``kmedist.load``.

        It holds no point and no bag's shares. The loaded result can ``assign`` and ``confirm``.
        """
        job = fingerprint(self._header())
        with StoreWriter(path, self.kind, job, overwrite, inputs=self.input_paths) as writer:
            self.write_into(writer)

    def write_into(self, writer: StoreWriter) -> None:
        """Write everything into a store that is claimed already, and commit it."""
        writer.write_header(*self._header())
        writer.commit()

    def _header(self) -> Header:
        attributes, arrays = atlas_header(self.atlas)
        described, columns = tables_header({name: getattr(self, name) for name in _TABLES})
        attributes |= described | {
            "pvalue": self.pvalue,
            "study": asdict(self.study),
            "template": asdict(self.template),
            "rules": [[list(map(int, condition)) for condition in rule] for rule in self.rules],
        }
        if len(self._compared_digests()):
            arrays["digests"] = (self._compared_digests(), None)
        return attributes, arrays | columns

    @classmethod
    def from_store(cls, stored: Generation) -> Self:
        """Read the comparison that a store holds."""
        attributes = stored.attributes
        digests = stored.arrays.get("digests")
        return cls(
            attributes["pvalue"],
            **read_tables(stored),
            study=Study(**attributes["study"]),
            template=Template.from_json(attributes["template"]),
            atlas=read_atlas(stored),
            rules=[[Condition(*each) for each in rule] for rule in attributes["rules"]],
            input_paths=(stored.store.url,),
            _digests=np.empty(0, np.int64) if digests is None else digests.read(),
        )

    def summarize(self) -> Summary:
        """Put the findings, and how they were found, into words."""
        return summarize_differences(self)

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the findings, their pictures and the methods."""
        # Imported here because report/ is a higher layer, and matplotlib is slow to import.
        from kmedist.report import save_comparison_report

        save_comparison_report(self, path, overwrite)

    def __repr__(self) -> str:
        return self.summarize().as_text()


def compare(
    data: DataLike,
    other: "DataLike | None" = None,
    *,
    within: str | None = None,
    covariates: str | Sequence[str] | None = None,
    n_permutations: int = 999,
    random_state: Seed = 0,
) -> Differences:
    """Find the columns and the regions in which distributions differ.

    Parameters
    ----------
    data, other : Bags, Gaussians, lists of arrays, tables, frames, or paths of files or stores
        Two collections or two tables; or ``data`` alone, labelled by classes, ordered grades, a
        number or times to an event. Frames and files may have text and gaps, and are read as the
        other side was. Infinite values count as gaps. Groups are permuted whole, and those that
        lie on several sides are compared with themselves. Events, which were read with ``time=``,
        also differ if their numbers of rows or their pauses do.
    within : str, optional
        A column of categories, such as cell types, which is kept or is text. Each other column is
        then also tested within each category, as part of the same search.
    covariates : names, optional
        What to adjust for, such as batch or age: columns of the bags' ``meta``, "size", or columns
        of two frames.
    n_permutations : int
        The least possible p-value is 1 / (n_permutations + 1).

    Returns
    -------
    Differences
        With ``pvalue``, ``columns``, ``regions``, ``within``, ``assign``, ``confirm``, ``save``
        and ``save_report``.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> before = pd.DataFrame({"delay": rng.exponential(9, 400), "load": rng.random(400)})
    >>> after = pd.DataFrame({"delay": rng.exponential(9, 400) + 5, "load": rng.random(400)})
    >>> result = compare(before, after)
    >>> result.pvalue, result.columns["column"][0], round(result.columns["effect"][0])
    (0.001, 'delay', 5)
    """
    n_permutations = check_integer("n_permutations", n_permutations)
    seed = check_seed(random_state)
    names = covariate_names(covariates)
    if within is not None and not isinstance(within, str):
        raise OptionError(f"within takes the name of one column, not {within!r:.60}.")
    with recording_warnings() as warnings:
        prepared = prepare_sides(data, other, names, within)
        cohort = Cohort.from_sides(prepared.sides, names)
        found = search(cohort, within, n_permutations, seed)
    study = Study.from_design(
        cohort,
        found.design,
        within=found.categories.column if found.categories else None,
        n_permutations=n_permutations,
        seed=seed,
        is_thinned=found.is_thinned,
        notes=_search_notes(found, prepared),
        call=_spelled_call("kmedist.compare", other, names, within, n_permutations, seed),
        warnings=warnings,
    )
    return Differences(
        *found.findings,
        study=study,
        template=Template.from_cohort(cohort),
        atlas=found.atlas,
        rules=[rule.conditions for rule in found.rules],
        input_paths=inputs_of(*cohort.parts),
        _search=found,
    )


def _search_notes(found: SearchRecord, prepared: PreparedSides) -> list[str]:
    n_tested = int(found.tallies.n_points.sum())
    notes = ["Every p-value is adjusted for the whole search."]
    notes += design_notes(
        found.cohort, found.design, prepared, n_tested, found.is_thinned, bool(found.rules)
    )
    if len(found.rules) == MAX_REGIONS:
        notes.append(f"Only the {MAX_REGIONS} strongest regions are listed.")
    if found.untested_categories:
        notes.append(
            f"Too few bags on some side have {listing(found.untested_categories)}, so nothing was "
            "tested within those."
        )
    return notes


def _spelled_call(
    function: str,
    other: object,
    covariates: list[str],
    within: str | None,
    n_permutations: int,
    seed: int,
) -> str:
    """Spell a call out for the report."""
    arguments = ["data"] if other is None else ["data", "other"]
    named = {"within": within, "covariates": covariates}
    arguments += [f"{name}={value!r}" for name, value in named.items() if value]
    arguments += [f"n_permutations={n_permutations}", f"random_state={seed}"]
    return f"{function}({', '.join(arguments)})"


def _digests_of(cohort: Cohort) -> np.ndarray:
    """Hash each bag's content. Rows of tables, and very small bags, get ``NO_DIGEST``."""
    if cohort.are_rows:
        return np.full(len(cohort), NO_DIGEST)
    digests = np.concatenate([content_digests(part) for part in cohort.parts])
    return np.where(cohort.sizes < _MIN_RECOGNISED_ROWS, NO_DIGEST, digests)
