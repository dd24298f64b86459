"""Putting a result into words, once, for terminals, JSON, notebooks and HTML pages.

Each kind of result has a function that gives its ``Summary``: sentences, facts and tables. This
module lays a summary out as text and as JSON, and ``report`` lays it out as a page. A summary holds
plain text only. Each renderer escapes it, so a user's names never become markup or control codes.

``kmedist --help`` imports this module, so it must not import NumPy or pandas.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kmedist.errors import printable

if TYPE_CHECKING:
    import pandas as pd

# JSON values by name.
Facts = dict[str, Any]

# A wider table is written as a short paragraph for each row.
MAX_LINE_WIDTH = 110
MAX_LISTED_ITEMS = 12
_BASELINE_TITLES = {
    "svm_on_means": "SVM on the bag means",
    "augmented_svm": "SVM on drawn points",
    "cox_on_summaries": "Cox on summaries",
    "cox_on_covariates": "Cox on covariates",
    "same_curve_for_all": "one curve for all",
    "random_sample_of_equal_bytes": "random, of equal bytes",
}
_BETTER = "better than"
_WORSE = "worse than"
_SAME = "the same as"
_UNCLEAR = "which these data cannot tell from"


class Entry(NamedTuple):
    """One field of a table."""

    text: str
    # Qualifies the text, as an interval does. A page sets it beneath, and a terminal in brackets.
    detail: str = ""
    # The rest is for pages only: bold type, an explanation of the text, and a bar of length 0 to 1.
    is_marked: bool = False
    gloss: str = ""
    bar: float | None = None


@dataclass(frozen=True)
class SummaryTable:
    """A table of text, in which the first entry of each row names the row.

    ``key`` is its anchor on a page. A table with no ``title`` comes directly under the verdict.
    The ``note`` is always shown, even if there are no rows. The ``caption`` says how to read the
    table, and only a page has room for it. ``only_in`` keeps the whole table for pages, or for
    terminals and notebooks.
    """

    key: str
    title: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[Entry]] = ()
    note: str = ""
    caption: str = ""
    only_in: Literal["page", "text"] | None = None

    def as_text(self) -> str:
        """Lay the table out in aligned columns or, if those would be too wide, row by row."""
        lines = self._aligned_lines()
        if any(len(line) > MAX_LINE_WIDTH for line in lines):
            lines = self._paragraph_lines()
        if self.note:
            lines.append(self.note)
        if self.title and lines:
            lines = [f"{self.title}:", *(f"  {line}" for line in lines)]
        return "\n".join(lines)

    def _aligned_lines(self) -> list[str]:
        if not self.rows:
            return []
        grid = [list(self.headings), *([_with_detail(entry) for entry in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = []
        for name, *values in grid:
            padded = map(str.rjust, values, widths[1:])
            lines.append("  ".join([name.ljust(widths[0]), *padded]).rstrip())
        return lines

    def _paragraph_lines(self) -> list[str]:
        lines = []
        for name, *entries in self.rows:
            named = zip(self.headings[1:], entries, strict=True)
            values = "; ".join(f"{heading}: {_with_detail(entry)}" for heading, entry in named)
            lines.append(name.text)
            lines += [f"   {line}" for line in (name.detail, values) if line]
        return lines


def _with_detail(entry: Entry) -> str:
    return f"{entry.text} ({entry.detail})" if entry.detail else entry.text


@dataclass(frozen=True)
class Summary:
    """All that there is to say of one result. Every part may be left out.

    Attributes
    ----------
    title, subtitle
        What kind of result this is, and what it was computed from.
    facts
        Values that people and programs both get. People are not shown those that are None.
    verdict, findings
        The result in one sentence, and the sentences that follow it.
    tables
    notes
        What a reader must know before relying on the result.
    background
        How the result was found. Only a page has room for these sentences.
    fields
        The values that JSON gives beside the facts, in place of the sentences and tables.
    """

    title: str = ""
    subtitle: str = ""
    facts: Facts = field(default_factory=dict)
    verdict: str = ""
    findings: Sequence[str] = ()
    tables: Sequence[SummaryTable] = ()
    notes: Sequence[str] = ()
    background: Sequence[str] = ()
    fields: Facts = field(default_factory=dict)

    @property
    def _short_tables(self) -> list[SummaryTable]:
        return [table for table in self.tables if table.only_in != "page"]

    def as_json(self) -> Facts:
        """Give the object that a command prints with ``--json``."""
        return self.facts | self.fields

    def as_text(self) -> str:
        """Lay the summary out for a terminal or a ``repr``, with control characters spelled out."""
        heading = ": ".join(filter(None, [self.title, self.subtitle]))
        width = max(map(len, self.facts), default=0)
        facts = [
            f"{name:{width}}  {format_fact(value)}"
            for name, value in self.facts.items()
            if value is not None
        ]
        paragraphs = [
            "\n".join(filter(None, [heading, *facts])),
            "\n".join(filter(None, [self.verdict, *self.findings])),
            *(table.as_text() for table in self._short_tables),
            "\n".join(self.notes),
        ]
        return printable("\n\n".join(filter(None, paragraphs)))

    def as_html(self) -> str:
        """Lay the summary out for a notebook's ``_repr_html_``."""
        heading = ": ".join(filter(None, [self.title, self.subtitle]))
        facts = [
            [name, format_fact(value)] for name, value in self.facts.items() if value is not None
        ]
        parts = [f"<b>{escape(heading)}</b>", _html_table([], facts)]
        parts += map(_html_paragraph, [self.verdict, *self.findings])
        for table in self._short_tables:
            rows = [[_with_detail(entry) for entry in row] for row in table.rows]
            parts.append(_html_paragraph(table.title))
            parts.append(_html_table(table.headings, rows))
            parts.append(_html_paragraph(table.note))
        parts += map(_html_paragraph, self.notes)
        return "".join(parts)


def _html_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def _html_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""

    def tagged(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag} style='text-align: left'>{escape(text)}</{tag}>" for text in texts)

    lines = [tagged("th", headings)] if headings else []
    lines += [tagged("th", row[:1]) + tagged("td", row[1:]) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


class Metric(NamedTuple):
    """How to present a metric. The code that computes a metric also supplies this.

    ``direction`` is 1 if higher values are better, −1 if lower ones are, and 0 if neither.
    """

    title: str
    direction: int = 0
    meaning: str = ""


class Plot(NamedTuple):
    """A plot of held-out predictions that suits some kind of outcome, which supplies this.

    Attributes
    ----------
    name
        The function of ``kmedist.plot`` that draws it, unless ``draw`` is given.
    title, caption
        What a page says above and below it.
    needs_metric
        A page leaves the plot out where this metric is undefined.
    is_per_output
        Whether to draw it for each of several responses, whose position is passed as ``target``.
    draw
        The outcome's own function, called as ``draw(evaluation, ax=ax)``.
    """

    name: str
    title: str
    caption: str
    needs_metric: str | None = None
    is_per_output: bool = False
    draw: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Scoreboard:
    """A model's scores beside those of its baselines, as a verdict and as tables.

    Attributes
    ----------
    name
        What was scored, such as "model".
    metrics
        How to present each metric, by its key, in the order in which to show them. The first that
        has a score leads the verdict. A score whose key is absent here is shown under that key.
    scores, baselines
        The value of each metric, or None where it is undefined; and the same for each baseline.
    intervals
        The 95% interval (low, high) of each score that has one.
    differences
        For each baseline and metric, the score less the baseline's, as (estimate, low, high). If
        these are given, the verdict says "better" only where the interval excludes zero.
    """

    name: str
    metrics: Mapping[str, Metric]
    scores: Mapping[str, Any]
    baselines: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    intervals: Mapping[str, Any] = field(default_factory=dict)
    differences: Mapping[str, Mapping[str, Any]] | None = None

    @property
    def measured(self) -> dict[str, Metric]:
        """The metrics that have a score, with the leading one first."""
        keys = [key for key in [*self.metrics, *self.scores] if self.scores.get(key) is not None]
        return {key: self.metrics.get(key, Metric(key.replace("_", " "))) for key in keys}

    def table(self) -> SummaryTable:
        """Make a row for each metric and a column for each learner. The best score is marked."""
        rows = [
            [Entry(metric.title, gloss=metric.meaning), *self._entries(name)]
            for name, metric in self.measured.items()
        ]
        headings = ["measure", self.name, *map(baseline_title, self.baselines)]
        return SummaryTable("scores", "", headings, rows)

    def _entries(self, key: str) -> list[Entry]:
        direction = self.measured[key].direction
        values = [scores.get(key) for scores in (self.scores, *self.baselines.values())]
        best = direction * max(direction * value for value in values if value is not None)
        is_contest = direction != 0 and len(values) > 1
        # Scores that read the same share the mark.
        entries = [
            Entry(text, is_marked=is_contest and text == format_score(best))
            for text in map(format_score, values)
        ]
        interval = self.intervals.get(key)
        if interval:
            entries[0] = entries[0]._replace(detail=format_interval(interval))
        return entries

    def differences_table(self) -> SummaryTable:
        """Tabulate the score less each baseline's, and mark differences that are clear of zero."""
        rows = []
        for key, metric in self.measured.items():
            gains = [differences[key] for differences in (self.differences or {}).values()]
            if any(gains) and metric.direction:
                rows.append([Entry(metric.title), *map(_difference_entry, gains)])
        return SummaryTable(
            "differences",
            f"The {self.name} less each baseline",
            ["measure", *map(baseline_title, self.differences or {})],
            rows,
            caption="Differences on the same bags, with 95% intervals. Those in bold are clear of "
            "zero.",
            only_in="page",
        )

    def verdict(self) -> str:
        """Set the leading metric against that of the best baseline, in one sentence."""
        if not self.measured:
            return "There were too few examples to measure the result."
        key, metric = next(iter(self.measured.items()))
        sentence = f"The {self.name}'s {metric.title} is {format_score(self.scores[key])}"
        interval = self.intervals.get(key)
        if interval:
            sentence += f" (95% interval {format_interval(interval)})"
        names = [name for name, scores in self.baselines.items() if scores.get(key) is not None]
        if not names or not metric.direction:
            return f"{sentence}."
        names.sort(key=lambda name: -metric.direction * self.baselines[name][key])
        relations = [self._relation(name, key) for name in names]
        # To be called better, the model must be better than every baseline.
        place = 0
        if relations[0] == _BETTER and _UNCLEAR in relations:
            place = relations.index(_UNCLEAR)
        whose = "the best baseline's" if place == 0 else "a baseline's"
        theirs = format_score(self.baselines[names[place]][key])
        return f"{sentence}, {relations[place]} {whose} {theirs} ({baseline_title(names[place])})."

    def _relation(self, baseline: str, key: str) -> str:
        """Choose the words that compare a score with a baseline's."""
        if self.differences is None:
            own = self.scores[key]
            theirs = self.baselines[baseline][key]
            if format_score(own) == format_score(theirs):
                return _SAME
            gain = own - theirs
        else:
            difference = self.differences[baseline][key]
            if not difference or difference[1] <= 0 <= difference[2]:
                return _UNCLEAR
            gain = difference[0]
        return _BETTER if self.measured[key].direction * gain > 0 else _WORSE


def _difference_entry(difference: tuple[float, float, float] | None) -> Entry:
    if difference is None:
        return Entry("-")
    _, low, high = difference
    return Entry(*format_estimate(*difference), is_marked=not low <= 0 <= high)


def baseline_title(name: str) -> str:
    """Spell a baseline's key for people."""
    return _BASELINE_TITLES.get(name, name.replace("_", " "))


def format_score(value: float | None) -> str:
    """Write a metric's value to three decimals, or in scientific notation if it is tiny or huge."""
    if value is None:
        return "-"
    if value == 0 or 0.01 <= abs(value) < 1e9:
        return f"{value:z.3f}"
    return f"{value:.2e}"


def format_estimate(value: float, low: float, high: float) -> tuple[str, str]:
    """Write a value and its interval, both in the notation that suits the interval's larger end."""
    largest = max(abs(low), abs(high))
    form = "z.3f" if largest == 0 or 0.005 <= largest < 1e9 else ".2e"
    return f"{value:{form}}", f"{low:{form}} to {high:{form}}"


def format_interval(interval: tuple[float, float]) -> str:
    """Write an interval as "low to high"."""
    return format_estimate(interval[0], *interval)[1]


def format_fact(value: object) -> str:
    """Write a JSON value on one line, with numbers rounded and long lists cut short."""
    if isinstance(value, dict):
        return _format_list([_format_item(name, item) for name, item in value.items()])
    if isinstance(value, list | tuple):
        return _format_list(value)
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def _format_item(name: str, value: object) -> str:
    if name == "name" and isinstance(value, str):
        return value
    return f"{name}: {format_fact(value)}"


def _format_list(items: Sequence[object]) -> str:
    shown = []
    for item in items[:MAX_LISTED_ITEMS]:
        text = format_fact(item)
        # Commas within numbers would read as further items.
        shown.append(text.replace(",", "") if isinstance(item, int | float) else text)
    if len(items) > MAX_LISTED_ITEMS:
        shown.append(f"and {len(items) - MAX_LISTED_ITEMS:,} more")
    return ", ".join(shown)


def json_records(table: "pd.DataFrame") -> list[Facts]:
    """Give a frame's rows for ``Summary.fields``. NaN and infinity, which JSON lacks, are None."""
    table = table.replace([float("inf"), -float("inf")], float("nan"))
    return table.astype(object).where(table.notna(), None).to_dict("records")
