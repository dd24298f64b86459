"""Telling the user what was read, and how."""

import logging
from typing import Any, TypeAlias

from kmedist import context
from kmedist.data.preprocessing import Indicate
from kmedist.errors import listing
from kmedist.read.catalog import FILE, Catalog
from kmedist.read.column_kinds import DATES, WINDOW_TIMES
from kmedist.read.encoder import BatchEncoder
from kmedist.read.layout import Layout
from kmedist.read.screening import BAG_FACT
from kmedist.read.subjects import note_on_subject
from kmedist.read.survey import Survey

# The ``summary`` of data that was read, which is also an entry of "inputs" in a command's JSON.
InputSummary: TypeAlias = dict[str, Any]

log = logging.getLogger("kmedist")
_COUNTS = {
    "n_dropped_rows": "rows dropped",
    "n_dropped_bags": "bags dropped",
    "n_imputed": "values imputed",
}


def summarize(catalog: Catalog, survey: Survey, encoder: BatchEncoder) -> InputSummary:
    """What was used, encoded, left out and missing."""
    layout = encoder.layout
    gaps = survey.statistics.gaps
    categories = encoder.preprocessor.categories
    notes = []
    if layout.bag is None:
        notes.append("Each row is one example.")
    elif layout.bag == FILE:
        notes.append("Each file or array is one bag.")
    notes += dict.fromkeys(note for sheet in catalog.sheets for note in sheet.notes)
    if layout.subject:
        notes.append(note_on_subject(layout.subject, "Rows"))
    if layout.dates:
        notes.append(f"{listing(layout.dates)} gave a trend, and the time of day, week and year.")
    if indicated := encoder.preprocessor.steps_of(Indicate):
        notes.append(f"Further columns mark the gaps in {listing(indicated)}.")
    if pooled := encoder.preprocessor.pooled:
        notes.append(f"The rare values of {listing(pooled)} were pooled.")
    return {
        "source": catalog.name,
        "n_files": len(catalog.sheets),
        "n_rows": survey.n_rows,
        "used": [name for name in layout.features if name not in categories],
        "encoded": categories,
        "transformed": layout.transform_functions,
        "kept": layout.kept,
        "left_out": layout.left_out,
        "take_in_with": {
            name: flag
            for name, why in layout.left_out.items()
            if (flag := _flag_for(name, why, catalog, layout))
        },
        "missing": gaps.counts,
        "n_dropped_rows": survey.n_source_rows - survey.n_rows,
        "n_dropped_bags": len(survey.emptied_bags),
        "n_imputed": gaps.n_filled,
        "notes": notes,
    }


def _flag_for(name: str, reason: str, catalog: Catalog, layout: Layout) -> str | None:
    """The flag that would make a measurement of a column that was left out unasked."""
    if reason in (DATES, WINDOW_TIMES):
        return "--dates"
    if reason.startswith(("text with", "text that differs", "text that is mostly")):
        return "--categorical"
    is_unasked = name in layout.screened_out or reason in (BAG_FACT, catalog.passive.get(name))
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
