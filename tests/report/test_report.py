"""Each kind of page, made by its command and opened in headless Chromium."""

import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import kmedist as km
from kmedist.report.evaluation_page import evaluation_page
from kmedist.report.page import Page
from kmedist.summary import Metric, Scoreboard
from tests.reference import long_table, spread_bags

MARKUP = "<b>x</b>"
LONG = "a_long_name_" * 12
BAGS = "cells.csv --bag bag"
BY_LABEL = f"{BAGS} --label label --exclude level"
BY_LEVEL = f"{BAGS} --label level --exclude label"
ROWS = "rows.csv --label level --lengthscale 1 --regularization 0.01"
# The commands that make each kind of page, and what it must say.
KINDS = {
    "classes": (
        [f"evaluate {BY_LABEL} --folds 2 -C 1 --baselines svm_on_means,augmented_svm --report"],
        "AUROC",
    ),
    "regression": ([f"evaluate {BY_LEVEL} --folds 2 -C 1 --features exact --report"], "R²"),
    "automatic": ([f"evaluate {BY_LABEL} --folds 2 --report"], "what the view sees"),
    "differences": ([f"compare {BY_LABEL} --report"], "Columns that differ"),
    "ranking": (
        [f"evaluate {BY_LEVEL} --folds 2 -C 1 --task ranking --report"],
        "pairwise accuracy",
    ),
    "anomaly": ([f"evaluate {BY_LABEL} --folds 2 --task anomaly --report"], "average precision"),
    "data": ([f"report {BAGS} --exclude label,level -o"], "A map of the bags"),
    "model": ([f"fit {BY_LABEL} --tune -C 1 -o m", "report m new_cells.csv -o"], "The search"),
    "conditional": ([f"conditional {ROWS} --kernel rbf --report"], "pinball loss"),
    "stored conditional": ([f"conditional {ROWS} -o m", "report m new_rows.csv -o"], "flatter"),
    "coreset": (["squash rows.csv --size 20 -o c.csv --report"], "random sample"),
    "squashed bags": (
        [f"squash {BAGS} --exclude label,level --size 5 -o s", "report s cells.csv -o"],
        "MMD",
    ),
}


class Tab:
    """A browser's tab, with the requests and the errors of the page that it last opened."""

    def __init__(self, page):
        self.page = page
        self.requests = []
        self.errors = []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("console", lambda message: self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(error))

    def open(self, url):
        self.requests.clear()
        self.errors.clear()
        self.page.goto(url)


@pytest.fixture(scope="module")
def tab():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=quiet)
        yield Tab(browser.new_page())


@pytest.fixture
def files(cli):
    for seed, prefix in enumerate(["", "new_"]):
        bags = spread_bags(seed, 24, size=20, classes=(MARKUP, "$y^"))
        frame = long_table(bags).rename(columns={"u": f"{MARKUP}日本", "v": LONG})
        frame["level"] = np.repeat(bags.samples.reshape(24, -1).std(axis=1), 20)
        frame["bag"] = MARKUP + frame["bag"]
        frame.to_csv(f"{prefix}cells.csv", index=False)
        frame.drop(columns=["bag", "label"])[::2].to_csv(f"{prefix}rows.csv", index=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_stands_alone_fits_the_screen_and_keeps_text_as_text(kind, cli, files, tab):
    (*before, last), expected = KINDS[kind]
    for command in before:
        cli(command)
    assert cli(f"{last} page.html --json").json["report"] == "page.html"
    url = Path("page.html").resolve().as_uri()
    tab.open(url)
    page = tab.page
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        widths = page.evaluate("[...document.images].map(each => each.naturalWidth && each.width)")
        assert 300 < min(widths) <= max(widths) < 600
        text = page.inner_text("body")
        assert all(phrase in text for phrase in (expected, MARKUP, f"kmedist {last} page.html"))
        assert page.locator("b").count() == 0
        assert "Not drawn" not in text
    assert [request for request in tab.requests if not request.startswith("data:")] == [url]
    assert tab.errors == []


def test_a_bag_s_id_is_text_within_its_picture(cli, files):
    cli(f"report {BY_LABEL} -o page.html")
    pictures = map(base64.b64decode, re.findall(r'base64,([^"]+)"', Path("page.html").read_text()))
    assert any(b"bag &lt;b&gt;x&lt;/b&gt;b" in each for each in pictures)


def test_a_file_is_not_replaced_unasked(cli, files):
    Path("page.html").write_text("mine")
    assert "--overwrite" in cli(f"report {BAGS} -o page.html", status=2).err
    assert (
        ".html"
        in cli(f"evaluate {BAGS} --label label --report other.csv --overwrite", status=2).err
    )
    assert Path("page.html").read_text() == "mine"


def test_save_report_has_the_warnings_and_the_call(tmp_path):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
    with pytest.warns(km.KmedistWarning, match="only 3"):
        found = km.evaluate(LogisticRegression(C=2), x, np.arange(30) < 3)
    found.save_report(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert all(
        each in text
        for each in ("fewer-folds", "kmedist.evaluate(LogisticRegression(C=2), data, y, repeats=1")
    )


@pytest.mark.parametrize(
    ("metric", "own", "relation"),
    [
        ("accuracy", 0.9, "better than"),
        ("accuracy", 0.6, "worse than"),
        ("rmse", 0.6, "worse than"),
        ("rmse", 0.5, "the same"),
    ],
)
def test_the_verdict_is_against_the_best_baseline(metric, own, relation):
    metrics = {"accuracy": Metric("accuracy", 1), "rmse": Metric("RMSE", -1)}
    baselines = {"a": {metric: 0.5}, "b": {metric: 0.8}}
    assert relation in Scoreboard("model", metrics, {metric: own}, baselines).verdict()


def test_a_ranker_s_order_and_a_name_pattern_carry_over_to_its_report(cli):
    for seed, folder in enumerate(["mice", "new"]):
        Path(folder).mkdir()
        for i, points in enumerate(spread_bags(seed, 12, size=30, classes=("a", "b", "c"))):
            path = f"{folder}/m {i}_Results.csv"
            pd.DataFrame(points, columns=["u", "v"]).to_csv(path, index=False)
    pd.DataFrame(
        {"mouse": [f"m {i}" for i in range(12)], "dose": ["low", "mid", "high"] * 4}
    ).to_csv("t.csv", index=False)
    fit = "fit mice --label-table t.csv --label dose --order low,mid,high -C 1 -o m"
    assert "--name-pattern" in cli(fit, status=2).err
    cli(f"{fit} --name-pattern {{mouse}}_Results")
    assert "pairwise accuracy is 1.000" in cli("report m new --label-table t.csv -o page.html").out


def test_another_source_than_the_one_squashed_is_pointed_out(cli, files):
    cli("squash rows.csv --size 9 -o c")
    pd.read_csv("rows.csv")[:100].to_csv("other.csv", index=False)
    assert cli("report c rows.csv -o a.html --json").json["warnings"] == []
    assert cli("report c other.csv -o b.html --json").json["warnings"][0]["code"] == "other-source"


@pytest.mark.parametrize(
    ("shift", "kept", "titles"),
    [
        (0, ["tile_x", "tile_y"], ["No columns or points are singled out"]),
        (2, ["i", "j"], ["The columns that matter", "The points that matter", "Where they lie"]),
        (2, ["area", "j"], ["The columns that matter", "The points that matter"]),
        (2, ["Y", "X"], ["The columns that matter", "The points that matter", "Where they lie"]),
    ],
)
def test_only_skill_is_explained_and_positions_get_a_map(shift, kept, titles, monkeypatch):
    rng = np.random.default_rng(0)
    bag, place = np.divmod(np.arange(24 * 25), 25)
    frame = pd.DataFrame(rng.normal(size=(600, 7)), columns=["u", "v", "area", "X", "Y", "i", "j"])
    frame = frame.assign(u=frame.u + shift * (bag % 2), bag=bag, label=bag % 2)
    frame["i"], frame["j"] = frame["tile_x"], frame["tile_y"] = np.divmod(place, 5)
    bags = km.read_bags(frame, bag="bag", label="label", columns=["u", "v"], keep=kept)
    found = km.evaluate(km.SMMClassifier(C=1), bags, folds=2, baselines=[])
    monkeypatch.setattr(Page, "draw", lambda page, title, *_, **__: page.pictures.append([title]))
    drawn = [picture[0] for picture in evaluation_page(found).pictures]
    assert [title for title in drawn if re.search("matter|lie|singled", title)] == titles
