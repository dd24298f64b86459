"""One summary as terminal text, JSON, a notebook's HTML and a page."""

import json

import pytest

from kmedist.report.page import Page
from kmedist.summary import MAX_LINE_WIDTH, Entry, Metric, Scoreboard, Summary, SummaryTable

ODD = "<b>x</b>\x1b[2J"


def page_text(summary, folder):
    Page.from_summary(summary).save(folder / "page.html", "", [])
    return (folder / "page.html").read_text()


def test_users_text_stays_text_in_every_part(tmp_path):
    table = SummaryTable(ODD, ODD, [ODD], [[Entry(ODD, ODD, gloss=ODD)]], ODD, ODD)
    summary = Summary(ODD, ODD, {ODD: ODD}, ODD, [ODD], [table], [ODD], [ODD], {"more": ODD})
    assert "\x1b" not in summary.as_text()
    assert summary.as_text().count(r"<b>x</b>\x1b[2J") == 12
    for html in (summary.as_html(), page_text(summary, tmp_path)):
        assert "<b>x" not in html
        assert "&lt;b&gt;x&lt;/b&gt;" in html
    assert json.loads(json.dumps(summary.as_json())) == {ODD: ODD, "more": ODD}


def test_a_metric_that_nobody_described_is_still_shown():
    scores = Scoreboard(
        "model",
        {"known": Metric("a known one", 1)},
        {"brand_new": 0.25, "known": 0.5, "undefined": None},
        {"guess": {"known": 0.125}},
    )
    assert [[entry.text for entry in row] for row in scores.table().rows] == [
        ["a known one", "0.500", "0.125"],
        ["brand new", "0.250", "-"],
    ]
    assert "a known one is 0.500, better than" in scores.verdict()


@pytest.mark.parametrize(("direction", "marked"), [(1, [0, 1]), (-1, [1, 0]), (0, [0, 0])])
def test_the_best_score_is_marked(direction, marked):
    scores = Scoreboard("model", {"m": Metric("m", direction)}, {"m": 1.0}, {"a": {"m": 2.0}})
    [[_, *entries]] = scores.table().rows
    assert [entry.is_marked for entry in entries] == marked


def test_a_table_too_wide_for_a_terminal_loses_nothing():
    rule = "a" * (MAX_LINE_WIDTH - 5)
    table = SummaryTable("t", "", ["rule", "share"], [[Entry(rule, "why"), Entry("5%", "4 to 6")]])
    assert table.as_text().splitlines() == [rule, "   why", "   share: 5% (4 to 6)"]


def test_a_table_may_be_for_pages_or_for_text_alone(tmp_path):
    tables = [SummaryTable(at, "T", note=f"for {at}", only_in=at) for at in ("page", "text")]
    summary = Summary(tables=tables)
    assert summary.as_text() == "T:\n  for text"
    assert "for page" not in summary.as_html()
    page = page_text(summary, tmp_path)
    assert "for page" in page
    assert "for text" not in page
