"""The --report flag. Reports are imported only when one is asked for, since matplotlib is slow to import."""

import logging
from contextvars import ContextVar
from typing import Annotated, Any

from kmedist.cli.options import flag
from kmedist.errors import KmedistWarning

Report = Annotated[
    str | None, flag("Write a self-contained HTML page about the result.", metavar="FILE")
]
command_line: ContextVar[str] = ContextVar("kmedist_command_line")
concerns: ContextVar[list[KmedistWarning]] = ContextVar("kmedist_concerns")


def check_report(path: str | None, overwrite: bool) -> None:
    if path is not None:
        from kmedist.report.page import check_report_path

        check_report_path(path, overwrite)


def write_report(page: Any, path: str) -> dict[str, str]:
    """Returns the fields for --json."""
    from kmedist.cluster.dry_run import is_dry_run

    page.save(path, command_line.get(), concerns.get())
    if not is_dry_run():
        logging.getLogger("kmedist").info("Wrote the report %s", path)
    return {"report": path}
