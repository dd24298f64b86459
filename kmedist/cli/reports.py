"""The page that --report asks for. Pages are imported only then, since matplotlib is slow."""

import logging
from typing import TYPE_CHECKING

from kmedist import context

if TYPE_CHECKING:
    from kmedist.report.page import Page


def check_report(path: str | None, overwrite: bool) -> None:
    """Refuse, before any work, a path to which the page could not be written."""
    if path is not None:
        from kmedist.report.page import check_report_path

        check_report_path(path, overwrite)


def write_report(page: "Page", path: str) -> dict[str, str]:
    """Write a page with this command's line and its warnings. Gives the fields for --json."""
    from kmedist.compute.dry_run import is_dry_run

    run = context.current()
    page.save(path, run.command_line, run.warning_records[-1])
    if not is_dry_run():
        logging.getLogger("kmedist").info("Wrote the report %s", path)
    return {"report": path}
