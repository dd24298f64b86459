"""``compare``, and its result: the columns and the regions in which distributions differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kmedist.comparison.coding import TextColumn
from kmedist.comparison.cohort import Cohort
from kmedist.comparison.event_sides import events_like
from kmedist.comparison.multiple_testing import ALPHA
from kmedist.comparison.search import SearchRecord, search
from kmedist.comparison.sides import PreparedSides, as_one_bag, open_like, prepare_sides
from kmedist.comparison.wording import summarize_differences
from kmedist.compute.execution import compute
from kmedist.data import Distributions
from kmedist.data.covariates import covariate_names
from kmedist.data.events import Events
from kmedist.data.kept_columns import trace_points
from kmedist.data.space import conform
from kmedist.data.table import Table
from kmedist.errors import KmedistWarning, check_integer, check_seed, recording_warnings
from kmedist.typing import DataLike, PathLike, Seed


@dataclass(eq=False, repr=False)
class Differences:
    """What ``compare`` found. Every p-value is adjusted for the whole search.

    The *sides* are the classes; "first" and "second"; or "lower" and "upper", the halves of a
    numeric label. Both tables begin with the strongest.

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
        For each of up to eight significant populations: its number, ``region``; its ``rule``; the
        ``side`` that has "more" or "less" of it, as ``direction`` says; each side's
        ``share_<side>``, with the 95% interval ``ci_low_<side>`` to ``ci_high_<side>``;
        ``rule_precision``, the share of the rule's points that lie in the region; ``rule_recall``,
        the share of the region that meets the rule; and ``pvalue``. Data with 64 columns or more
        also has ``markers``, the columns that set the region apart most.
    n_permutations : int
    """

    pvalue: float
    columns: pd.DataFrame
    regions: pd.DataFrame
    n_permutations: int
    # These two are for the package's own summaries, plots and exports.
    search: SearchRecord
    prepared: PreparedSides
    _call: str
    _warnings: list[KmedistWarning]

    @property
    def changed_columns(self) -> pd.DataFrame:
        """The rows of ``columns`` that are significant."""
        return self.columns[self.columns["pvalue"] <= ALPHA]

    def assign(self, X: DataLike) -> pd.DataFrame:
        """Give the ``region`` of each point of ``X``, or 0 for none.

        The rows of a pandas frame keep their order and index, and other points come bag by bag.
        Beside the region are the bag's ``id`` and the ``point``'s position there, any ``file`` and
        ``row`` (from 1), and any kept columns. A table has no ``id``. Events give only the rows
        that are in a bag.
        """
        cohort = self.search.cohort
        # Of two logs, one may lack a column that was empty.
        compared = max(cohort.events, key=lambda part: part.log.n_columns, default=cohort.parts[0])
        side = open_like(X, compared)
        bags = as_one_bag(side) if isinstance(side, Table) else side
        conformed: Distributions
        if cohort.events and isinstance(bags, Events):
            bags = conformed = events_like(bags, cohort.events)
        else:
            conformed = conform(bags, compared)
        numbers = self.search.atlas.assign_points(conformed)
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
        columns = self.search.atlas.coding.columns
        for number, rule in enumerate(self.search.rules, 1):
            for condition in rule.conditions:
                column = columns[condition.column]
                if condition.number == 0 and isinstance(column, TextColumn):
                    outputs = bags.preprocessor.outputs_of(column.name)
                    positions = [bags.columns.index(name) for name in outputs]
                    has_word = compute(bags.gather("samples")[:, positions].any(axis=1))
                    numbers[has_word & (numbers == number)] = 0

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the columns, the regions and their pictures."""
        # Imported here because report/ is a higher layer, and matplotlib is slow to import.
        from kmedist.report import save_comparison_report

        save_comparison_report(self, path, overwrite, self._call, self._warnings)

    def __repr__(self) -> str:
        return summarize_differences(self).as_text()


def compare(
    data: DataLike,
    other: "DataLike | None" = None,
    *,
    covariates: str | Sequence[str] | None = None,
    n_permutations: int = 999,
    random_state: Seed = 0,
) -> Differences:
    """Find the columns and the regions in which distributions differ.

    Parameters
    ----------
    data, other : Bags, Gaussians, lists of arrays, tables, frames, or paths of files or stores
        Two collections or two tables; or ``data`` alone, labelled by classes or by a number. Frames
        and files may have text and gaps, and are read as the other side was. Infinite values
        count as gaps. Groups are permuted whole, and those that lie on several sides are compared
        with themselves. Events, which were read with ``time=``, also differ if their numbers of
        rows or their pauses do.
    covariates : names, optional
        What to adjust for, such as batch or age: columns of the bags' ``meta``, "size", or columns
        of two frames.
    n_permutations : int
        The least possible p-value is 1 / (n_permutations + 1).

    Returns
    -------
    Differences
        With ``pvalue``, ``columns``, ``regions``, ``assign`` and ``save_report``.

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
    with recording_warnings() as warnings:
        prepared = prepare_sides(data, other, names)
        found = search(Cohort.from_sides(prepared.sides, names), n_permutations, seed)
    arguments = ["data"] if other is None else ["data", "other"]
    if names:
        arguments.append(f"covariates={names!r}")
    arguments += [f"n_permutations={n_permutations}", f"random_state={seed}"]
    call = f"kmedist.compare({', '.join(arguments)})"
    return Differences(
        found.pvalue, found.columns, found.regions, n_permutations, found, prepared, call, warnings
    )
