"""Telling the user what was read, and how."""

import logging
from typing import Any, TypeAlias

from kmedist import context
from kmedist.data.preprocessing import Indicate, Preprocessor
from kmedist.data.recipes import FILLING
from kmedist.errors import listing
from kmedist.read.bag_keys import WINDOW_TIMES
from kmedist.read.column_plan import ALL_DIFFERENT, DATES, ColumnPlan
from kmedist.read.counts import Counts
from kmedist.read.decide import MOSTLY_BLANK, ONE_VALUE, TOO_MANY_TO_COMPARE
from kmedist.read.names import Names
from kmedist.read.screening import BAG_FACT
from kmedist.read.source import FILE, Source
from kmedist.read.subjects import note_on_subject
from kmedist.read.text_rules import FREE_TEXT, RARELY_REPEATS

# The ``summary`` of data that was read, which is also an entry of "inputs" in a command's JSON.
InputSummary: TypeAlias = dict[str, Any]

log = logging.getLogger("kmedist")
_COUNTS = {
    "n_dropped_rows": "rows dropped",
    "n_dropped_bags": "bags dropped",
    "n_imputed": "values imputed",
}
_UNFIT_TEXT = (
    ALL_DIFFERENT,
    FREE_TEXT,
    MOSTLY_BLANK,
    ONE_VALUE,
    RARELY_REPEATS,
    TOO_MANY_TO_COMPARE,
)


def summarize(
    source: Source, plan: ColumnPlan, preprocessor: Preprocessor, counts: Counts, kept: Counts
) -> InputSummary:
    """Say what was used, encoded, left out and missing.

    ``counts`` are of all the rows, and ``kept`` of those that were not dropped.
    """
    categories = preprocessor.categories
    flags = {name: _flag_for(name, source, plan) for name in plan.left_out}
    n_filled = sum(gaps.n_rows for gaps in kept.gaps(plan).values())
    n_lost_bags = 0
    if counts.bags is not None and kept.bags is not None:
        n_lost_bags = len(counts.bags.ids) - len(kept.bags.ids)
    return {
        "source": source.name,
        "n_files": len(source.tables),
        "n_rows": kept.n_rows,
        "used": [name for name, kind in plan.features.items() if kind == "number"],
        "encoded": {
            name: categories.get(plan.stored_name(name), []) for name in plan.text_features
        },
        "transformed": {name: step.function for name, step in plan.transforms.items()},
        "kept": plan.kept,
        "left_out": plan.left_out,
        "take_in_with": {name: flag for name, flag in flags.items() if flag},
        "missing": {name: gaps.n_rows for name, gaps in counts.gaps(plan).items()},
        "n_dropped_rows": counts.n_rows - kept.n_rows,
        "n_dropped_bags": n_lost_bags,
        "n_imputed": n_filled if plan.missing in FILLING else 0,
        "notes": _notes(source, plan, preprocessor),
    }


def with_event_columns(summary: InputSummary, preprocessor: Preprocessor) -> InputSummary:
    """Say which columns of a log the bags of events use, and how."""
    categories = preprocessor.categories
    unused = [
        name
        for name in (*summary["used"], *summary["encoded"])
        if not Names(preprocessor.columns).find(name)
    ]
    counted = [name for name, words in categories.items() if not words]
    notes = [f"The distinct values of {listing(counted)} are counted."] if counted else []
    return summary | {
        "used": [name for name in summary["used"] if name not in unused],
        "encoded": {name: words for name, words in categories.items() if words},
        "left_out": summary["left_out"] | dict.fromkeys(unused, BAG_FACT),
        "take_in_with": summary["take_in_with"] | dict.fromkeys(unused, "--columns"),
        "notes": [*summary["notes"], *notes],
    }


def _notes(source: Source, plan: ColumnPlan, preprocessor: Preprocessor) -> list[str]:
    notes = []
    if plan.bag is None:
        notes.append("Each row is one example.")
    elif plan.bag == FILE:
        notes.append("Each file or array is one bag.")
    notes += dict.fromkeys(note for table in source.tables for note in table.notes)
    if len(source.table_columns) > 1:
        notes.append(f"The tables are {listing(source.table_columns)}.")
    if plan.subject:
        notes.append(note_on_subject(plan.subject, "Rows"))
    if plan.dates and not plan.time:
        notes.append(f"{listing(plan.dates)} gave a trend, and the time of day, week and year.")
    if indicated := preprocessor.steps_of(Indicate):
        notes.append(f"Further columns mark the gaps in {listing(indicated)}.")
    if preprocessor.pooled:
        notes.append(f"The rare values of {listing(preprocessor.pooled)} were pooled.")
    return notes


def _flag_for(name: str, source: Source, plan: ColumnPlan) -> str | None:
    """Name the flag that would make a measurement of a column that was left out unasked."""
    reason = plan.left_out[name]
    if reason in (DATES, WINDOW_TIMES):
        return "--dates"
    if reason in _UNFIT_TEXT:
        return "--categorical"
    is_unasked = name in plan.set_aside or reason in (BAG_FACT, source.ignored.get(name))
    return "--columns" if is_unasked else None


def report(summary: InputSummary) -> None:
    """Log a summary, and hand it to whoever collects them, as the run context asks."""
    run = context.current()
    if not run.reports_inputs:
        return
    if run.input_summaries is not None:
        run.input_summaries.append(summary)
    log.info("%s", _as_text(summary))


def _as_text(summary: InputSummary) -> str:
    sizes = {name: f"{len(values)} values" for name, values in summary["encoded"].items()}
    flags = summary["take_in_with"]
    reasons = {
        name: f"{reason}; {flags[name]} takes it in" if name in flags else reason
        for name, reason in summary["left_out"].items()
    }
    counts = [f"{summary[key]:,} {noun}" for key, noun in _COUNTS.items() if summary[key]]
    details = {
        "used": listing(summary["used"], 12),
        "one-hot encoded": _by_remark(sizes),
        "transformed": _by_remark(summary["transformed"]),
        "kept": listing(summary["kept"]),
        "left out": _by_remark(reasons),
        "missing": ", ".join(counts),
    }
    heading = [f"Read {summary['n_rows']:,} rows from {summary['source']}.", *summary["notes"]]
    lines = [f"  {topic}: {text}" for topic, text in details.items() if text]
    return "\n".join([" ".join(heading), *lines])


def _by_remark(remarks: dict[str, str]) -> str:
    """List columns with a remark on each, saying each remark once."""
    columns: dict[str, list[str]] = {}
    for name, remark in remarks.items():
        columns.setdefault(remark, []).append(name)
    return "; ".join(f"{listing(names)} ({remark})" for remark, names in columns.items())
