"""What a page holds, and writing it."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from kmedist.cluster import progress
from kmedist.data.description import Facts, as_text
from kmedist.errors import KmedistError, KmedistWarning, OptionError, withholding_warnings
from kmedist.report.comparison import Comparison
from kmedist.store.files import check_unused, write_file

# Text stays text, which the reader's browser sets in any script. Fixed ids make a page the same each time.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kmedist",
    "font.size": 10,
    "text.usetex": False,
}
_WORDS = {
    "n_samples": "points",
    "n_iter": "iterations",
    "level2": "level 2",
    "label_counts": "labels",
}
_INCHES, _DOTS_PER_INCH, _MOST_SHAPES = (4.6, 3.5), 200, 200


def check_report_path(path: Any, overwrite: bool) -> None:
    if not isinstance(path, str | os.PathLike) or not str(path).lower().endswith((".html", ".htm")):
        raise OptionError(f"A report's name must end in .html, and {path} does not.")
    check_unused(path, overwrite)


@dataclass
class Page:
    """``facts`` are lists by their heading. ``columns`` has a row of figures for each column of the data."""

    title: str
    subtitle: str
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)
    figures: list[tuple[str, str, str]] = field(default_factory=list)
    facts: dict[str, Facts] = field(default_factory=dict)
    columns: list[list[str]] = field(default_factory=list)
    columns_note: str = ""
    approximation: str = ""

    def draw(
        self, title: str, caption: str, plot: Callable[..., Any], *arguments: Any, **options: Any
    ) -> None:
        """Add a figure. If the data does not allow it, the page says why."""
        with (
            matplotlib.rc_context(_STYLE),
            progress.stage("Drawing"),
            progress.listening(None),
            withholding_warnings(),
        ):
            warnings.filterwarnings(
                "ignore", "Glyph .* missing|.*does not support .* natively|constrained_layout"
            )
            ax = Figure(_INCHES, layout="constrained").subplots()
            try:
                plot(*arguments, ax=ax, **options)
            except KmedistError as error:
                if error.retryable:
                    raise
                self.figures.append((title, f"Not drawn. {error}", ""))
                return
            for shapes in ax.collections:
                shapes.set_rasterized(len(shapes.get_offsets()) > _MOST_SHAPES)  # type: ignore[arg-type]
            content = io.BytesIO()
            ax.figure.savefig(content, format="svg", dpi=_DOTS_PER_INCH, metadata={"Date": None})  # type: ignore[union-attr]
        self.figures.append((title, caption, base64.b64encode(content.getvalue()).decode()))

    def save(self, path: Any, command: str, warned: Sequence[KmedistWarning]) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("kmedist.report", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        environment.filters |= {"as_text": as_text, "in_words": _in_words}
        text = environment.get_template("page.html").render(
            page=self, command=command, warnings=warned, version=metadata.version("kmedist")
        )
        write_file(path, text.encode(errors="replace"))


def _in_words(key: str) -> str:
    return _WORDS.get(key, key.removeprefix("n_").replace("_", " "))
