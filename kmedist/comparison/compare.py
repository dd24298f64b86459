"""``compare``: where distributions differ, with a result that can report itself."""

from collections.abc import Sequence

from kmedist.comparison.inputs import as_inputs
from kmedist.comparison.result import Findings
from kmedist.data.covariates import covariate_names
from kmedist.errors import check_integer, check_seed, recording_warnings
from kmedist.store.location import Location
from kmedist.store.overlap import refuse_overlap
from kmedist.typing import DataLike, PathLike, Seed


class Differences(Findings):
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
        units; their difference, ``effect``; and ``pvalue``.
    regions : DataFrame
        For each of up to eight significant populations: its number, ``region``; its ``rule``; the
        ``side`` that has "more" or "less" of it, as ``direction`` says; each side's
        ``share_<side>``, with the 95% interval ``ci_low_<side>`` to ``ci_high_<side>``;
        ``rule_precision``, the share of the rule's points that lie in the region; ``rule_recall``,
        the share of the region that meets the rule; and ``pvalue``.
    n_permutations : int
    """

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, with the columns, the regions and their pictures."""
        # Imported here because matplotlib is slow to import.
        from kmedist.report.comparison_page import differences_page
        from kmedist.report.page import check_report_path

        check_report_path(path, overwrite)
        inputs = [path for part in self._search.cohort.parts for path in part.input_paths]
        refuse_overlap(Location.from_path(path).url, inputs)
        differences_page(self).save(path, self._call, self._warnings)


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
    data, other : Bags, Gaussians, lists of arrays, tables, frames or paths of files
        Two collections or two tables; or ``data`` alone, labelled by classes or by a number. Frames
        and files may have text and gaps, and are read as the other side was. Groups are permuted
        whole, and those that lie on several sides are compared with themselves.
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
        result = Differences.of(as_inputs(data, other, names), names, n_permutations, seed)
    arguments = ["data"] if other is None else ["data", "other"]
    if names:
        arguments.append(f"covariates={names!r}")
    arguments += [f"n_permutations={n_permutations}", f"random_state={seed}"]
    result._call = f"kmedist.compare({', '.join(arguments)})"
    result._warnings = warnings
    return result
