"""A page: what it holds, drawing its plots, and writing it as HTML."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kmedist.compute import progress
from kmedist.data.description import Facts, format_fact
from kmedist.errors import KmedistError, KmedistWarning, OptionError, withholding_warnings
from kmedist.report.comparison import Comparison
from kmedist.store.files import check_unused, writing_file
from kmedist.typing import PathLike

_STYLE: dict[Any, Any] = {
    # Text stays text, which the reader's browser sets in any script.
    "svg.fonttype": "none",
    # Fixed ids make a page the same each time.
    "svg.hashsalt": "kmedist",
    "font.size": 10,
    "text.usetex": False,
}
_HARMLESS_WARNINGS = "Glyph .* missing|.*does not support .* natively|constrained_layout"
_FACT_TITLES = {
    "n_samples": "points",
    "n_iter": "iterations",
    "level2": "level 2",
    "label_counts": "labels",
}
_FIGURE_INCHES = (4.6, 3.5)
_DOTS_PER_INCH = 200
# More shapes than this become one bitmap, which keeps the page small.
_MOST_VECTOR_SHAPES = 200


def check_report_path(path: PathLike, overwrite: bool) -> None:
    """Refuse a path that does not name an HTML file, or that is taken."""
    if not isinstance(path, str | os.PathLike) or not str(path).lower().endswith((".html", ".htm")):
        raise OptionError(f"A report's name must end in .html, and {path} does not.")
    check_unused(path, overwrite)


class Picture(NamedTuple):
    """A plot on a page. ``svg`` is in base64, and empty if the plot could not be drawn."""

    title: str
    caption: str
    svg: str


class TextTable(NamedTuple):
    """A section with a table. Each cell has its text, and any smaller text beneath."""

    key: str
    title: str
    headings: list[str]
    rows: list[list[tuple[str, str]]]
    note: str


@dataclass
class Page:
    """All that ``page.html`` shows, but for the warnings and the command.

    ``facts`` holds a list of facts under each heading. ``columns`` has a row of figures for each
    column of the data.
    """

    title: str
    subtitle: str
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)
    # Sentences that follow the verdict, and the metrics of whole groups.
    findings: list[str] = field(default_factory=list)
    by_group: Comparison | None = None
    # The leading sentence of a page that has no ``comparison``.
    verdict: str = ""
    tables: list[TextTable] = field(default_factory=list)
    # The rows of an automatic SMM's ``views_`` that have weight.
    views: list[Facts] = field(default_factory=list)
    views_note: str = ""
    figures: list[Picture] = field(default_factory=list)
    facts: dict[str, Facts] = field(default_factory=dict)
    columns: list[list[str]] = field(default_factory=list)
    columns_note: str = ""
    approximation: str = ""

    def draw(
        self,
        title: str,
        caption: str,
        plot: Callable[..., Axes | None],
        *arguments: Any,
        **options: Any,
    ) -> None:
        """Add the picture that ``plot`` draws. If the data does not allow it, the page says why."""
        with (
            matplotlib.rc_context(_STYLE),
            progress.stage("Drawing"),
            progress.listening(None),
            withholding_warnings(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
            figure = Figure(_FIGURE_INCHES, layout="constrained")
            ax = figure.subplots()
            try:
                plot(*arguments, ax=ax, **options)
            except KmedistError as error:
                if error.retryable:
                    raise
                self.figures.append(Picture(title, f"Not drawn. {error}", ""))
            else:
                self.figures.append(Picture(title, caption, _encoded_svg(figure, ax)))

    def save(self, path: PathLike, command: str, warned: Sequence[KmedistWarning]) -> None:
        """Write the page, with the command that reproduces it and the warnings that it gave."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("kmedist.report", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        environment.filters |= {"as_text": format_fact, "in_words": _fact_title}
        text = environment.get_template("page.html").render(
            page=self, command=command, warnings=warned, version=metadata.version("kmedist")
        )
        with writing_file(path) as file:
            file.write(text.encode(errors="replace"))


def _encoded_svg(figure: Figure, ax: Axes) -> str:
    """A figure whose plot is on ``ax``, as SVG in base64."""
    for shapes in ax.collections:
        shapes.set_rasterized(np.shape(shapes.get_offsets())[0] > _MOST_VECTOR_SHAPES)
    content = io.BytesIO()
    figure.savefig(content, format="svg", dpi=_DOTS_PER_INCH, metadata={"Date": None})
    return base64.b64encode(content.getvalue()).decode()


def _fact_title(key: str) -> str:
    return _FACT_TITLES.get(key, key.removeprefix("n_").replace("_", " "))
