"""What a command gives back: its result as text and as JSON, and the page of ``--report``.

Libraries are imported only where they are used, which keeps ``kmedist --help`` quick.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from kmedist import context
from kmedist.errors import emit
from kmedist.summary import Facts, Summary

if TYPE_CHECKING:
    from kmedist.comparison.differences import Differences
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.learn.evaluation.result import Evaluation
    from kmedist.learn.model import Model
    from kmedist.report.page import Page


class Result(NamedTuple):
    """What a command found: ``fields`` for --json, ``text`` for people, and its exit status."""

    fields: Facts
    text: str
    status: int = 0

    @classmethod
    def from_summary(cls, summary: Summary, **more_fields: Any) -> Self:
        """Render a summary both ways. ``more_fields`` go into the JSON alone."""
        return cls(summary.as_json() | more_fields, summary.as_text())


def describe(stored: "Collection | Coreset | Model | Differences", path: str | None) -> Result:
    """List the facts about what is stored at a path, and how faithful it is if it was squashed."""
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.description import data_facts, summarize_fidelity

    facts: Facts = {"path": path, "kind": stored.kind}
    if not isinstance(stored, Collection | Coreset):
        summary = stored.summarize()
        return Result.from_summary(replace(summary, facts=facts | summary.facts))
    facts |= data_facts(stored)
    if not stored.fidelity:
        return Result.from_summary(Summary(facts=facts))
    made_for = stored.made_for if isinstance(stored, Collection) else None
    facts["model_params"] = made_for["params"] if made_for else None
    fidelity = summarize_fidelity(stored.fidelity)
    text = f"{Summary(facts=facts).as_text()}\n\n{fidelity.as_text()}"
    return Result(facts | fidelity.as_json(), text)


def warn_of_neglected_classes(evaluation: "Evaluation") -> None:
    """Warn if the model almost never predicts some class."""
    from kmedist.learn.evaluation.words import neglected_classes

    warning = neglected_classes(evaluation)
    if warning is not None:
        emit(warning)


def check_report(path: str | None, overwrite: bool) -> None:
    """Refuse, before any work, a path to which the page could not be written."""
    if path is not None:
        from kmedist.report.page import check_report_path

        check_report_path(path, overwrite)


def write_report(page: "Page", path: str) -> dict[str, str]:
    """Write a page with this command's line and its warnings. Give the fields for --json."""
    from kmedist.compute.dry_run import is_dry_run

    run = context.current()
    page.save(path, run.command_line, run.warning_records[-1])
    if not is_dry_run():
        logging.getLogger("kmedist").info("Wrote the report %s", path)
    return {"report": path}
