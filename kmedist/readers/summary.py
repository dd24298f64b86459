"""Telling the user what was read, and how."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow.compute as pc

from kmedist.errors import listing
from kmedist.readers.batches import Encoding
from kmedist.readers.catalog import FILE, Catalog
from kmedist.readers.survey import Survey

log = logging.getLogger("kmedist")


def summarize(catalog: Catalog, surveyed: Survey, encoding: Encoding) -> dict[str, Any]:
    layout, found = encoding.layout, surveyed.found
    emptied = found.gaps.emptied
    by = {None: "Each row is one example.", FILE: "Each file or array is one bag."}.get(layout.bag)
    return {
        "source": catalog.name,
        "n_files": len(catalog.sheets),
        "n_rows": surveyed.n_rows,
        "used": [name for name in layout.features if name not in encoding.categories],
        "encoded": encoding.categories,
        "transformed": layout.transform,
        "kept": layout.kept,
        "left_out": layout.left_out,
        "missing": found.gaps.counts,
        "n_dropped_rows": sum(surveyed.sheet_sizes) - surveyed.n_rows,
        "n_dropped_bags": 0
        if emptied is None
        else len(emptied) - (pc.sum(pc.is_in(emptied, found.ids)).as_py() or 0),
        "n_imputed": found.gaps.n_filled,
        "notes": [
            *filter(None, [by]),
            *dict.fromkeys(note for sheet in catalog.sheets for note in sheet.notes),
        ],
    }


def report(summary: dict[str, Any]) -> None:
    def by_value(mapping: dict[str, str]) -> str:
        names: dict[str, list[str]] = {}
        for name, value in mapping.items():
            names.setdefault(value, []).append(name)
        return "; ".join(f"{listing(each)} ({value})" for value, each in names.items())

    counts = [
        f"{summary[key]:,} {text}"
        for key, text in (
            ("n_dropped_rows", "rows dropped"),
            ("n_dropped_bags", "bags dropped"),
            ("n_imputed", "values imputed"),
        )
        if summary[key]
    ]
    lines = {
        "used": listing(summary["used"], 12),
        "one-hot encoded": by_value(
            {name: f"{len(values)} values" for name, values in summary["encoded"].items()}
        ),
        "transformed": by_value(summary["transformed"]),
        "kept": listing(summary["kept"]),
        "left out": by_value(summary["left_out"]),
        "missing": ", ".join(counts),
    }
    heading = " ".join(
        [f"Read {summary['n_rows']:,} rows from {summary['source']}.", *summary["notes"]]
    )
    text = "\n".join([heading, *(f"  {name}: {line}" for name, line in lines.items() if line)])
    log.info("%s", text, extra={"summary": summary})


@contextmanager
def quietly() -> Iterator[None]:
    def drop(record: logging.LogRecord) -> bool:
        return not hasattr(record, "summary")

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
