"""A page: what it holds, drawing its plots, and writing it as HTML."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple, Self

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kmedist.compute import progress
from kmedist.errors import KmedistError, KmedistWarning, OptionError, withholding_warnings
from kmedist.store.output_files import check_unused, writing_file
from kmedist.summary import Facts, Summary, SummaryTable, format_fact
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
MAX_VECTOR_SHAPES = 200
MAX_UNBROKEN_WORD = 12


def check_report_path(path: PathLike, overwrite: bool, inputs: Sequence[str] = ()) -> None:
    """Refuse a path that names no HTML file, is taken, or lies among the paths of ``inputs``."""
    if not isinstance(path, str | os.PathLike) or not str(path).lower().endswith((".html", ".htm")):
        raise OptionError(f"A report's name must end in .html, and {path} does not.")
    check_unused(path, overwrite, inputs)


class Picture(NamedTuple):
    """A plot on a page. ``svg`` is in base64, and empty if the plot could not be drawn."""

    title: str
    caption: str
    svg: str


@dataclass
class Page:
    """All that ``page.html`` shows, but for the warnings and the command.

    The first six fields come from a ``Summary``. ``facts`` holds a list of facts under each
    heading, and ``columns`` is the table of quantiles that follows those of the data.
    """

    title: str
    subtitle: str
    verdict: str = ""
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tables: list[SummaryTable] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    facts: dict[str, Facts] = field(default_factory=dict)
    columns: SummaryTable | None = None
    approximation: str = ""
    # A paragraph to paste into a paper.
    methods: str = ""

    @classmethod
    def from_summary(cls, summary: Summary) -> Self:
        """Begin a page with a result's sentences and tables."""
        return cls(
            summary.title,
            summary.subtitle,
            summary.verdict,
            list(summary.findings),
            [*summary.background, *summary.notes],
            [table for table in summary.tables if table.only_in != "text"],
        )

    def draw(
        self,
        title: str,
        caption: str,
        plot: Callable[..., Axes | None],
        *arguments: Any,
        **options: Any,
    ) -> None:
        """Add the picture that ``plot(*arguments, ax=ax, **options)`` draws.

        If the plot refuses the data, the page says why in place of the picture.
        """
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
                self.pictures.append(Picture(title, f"Not drawn. {error}", ""))
            else:
                self.pictures.append(Picture(title, caption, _encoded_svg(figure, ax)))

    def save(self, path: PathLike, command: str, warned: Sequence[KmedistWarning]) -> None:
        """Write the page, with the command that reproduces it and the warnings that it gave."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("kmedist.report", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        environment.filters |= {"format_fact": format_fact, "fact_title": _fact_title}
        environment.tests["long_named"] = _has_long_names
        text = environment.get_template("page.html").render(
            page=self, command=command, warnings=warned, version=metadata.version("kmedist")
        )
        with writing_file(path) as file:
            file.write(text.encode(errors="replace"))


def _encoded_svg(figure: Figure, ax: Axes) -> str:
    """Encode a figure, whose plot is on ``ax``, as SVG in base64."""
    for shapes in ax.collections:
        if np.shape(shapes.get_offsets())[0] > MAX_VECTOR_SHAPES:
            shapes.set_rasterized(True)
    content = io.BytesIO()
    figure.savefig(content, format="svg", dpi=_DOTS_PER_INCH, metadata={"Date": None})
    return base64.b64encode(content.getvalue()).decode()


def _fact_title(key: str) -> str:
    """Spell a fact's JSON key for people."""
    return _FACT_TITLES.get(key, key.removeprefix("n_").replace("_", " "))


def _has_long_names(table: SummaryTable) -> bool:
    """Tell whether a row's name has a word that must be broken to fit a phone's screen."""
    words = (word for row in table.rows for word in row[0].text.split())
    return any(len(word) > MAX_UNBROKEN_WORD for word in words)
