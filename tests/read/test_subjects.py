"""One subject's bags are a group, however the files say whose they are."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.comparison.sides import prepare_sides
from kmedist.learn.labels import open_labelled
from kmedist.read.relabel import regrouped
from kmedist.read.subject_rules import subject_of_bags
from kmedist.read.subjects import with_found_subjects

PEOPLE = pd.DataFrame({"person": [f"p{i}" for i in range(8)], "status": [0, 1] * 4})
LABELS = {"label_table": PEOPLE, "label": "status", "label_key": "person"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frames = []
    for person in PEOPLE.person:
        for visit in (1, 2):
            frame = pd.DataFrame({"x": rng.normal(size=5)})
            Path(f"visits/{visit}").mkdir(parents=True, exist_ok=True)
            frame.to_csv(f"visits/{visit}/{person}_{visit}.csv", index=False)
            frames.append(
                frame.assign(person=person, sample=f"{person}_{visit}", visit=visit, error=0.1)
            )
    pd.concat(frames).to_csv("cells.csv", index=False)
    pd.concat(frames).drop_duplicates("sample").to_csv("rows.csv", index=False)
    PEOPLE.to_csv("people.csv", index=False)


READERS = {
    "pattern": lambda **more: km.read_bags(
        "visits/*/*.csv", name_pattern="{person}_{visit}", **LABELS, **more
    ),
    "lone field": lambda **more: km.read_bags(
        "visits/*/*.csv", name_pattern="{person}_*", label_table=PEOPLE, label="status", **more
    ),
    "column": lambda **more: km.read_bags("cells.csv", bag="sample", columns="x", **LABELS, **more),
    "bag key": lambda **more: km.read_bags(
        "cells.csv", bag="person,visit", columns="x", **LABELS, **more
    ),
    "meta": lambda **more: km.read_bags("cells.csv", bag="sample", **more),
    "rows": lambda **more: km.read_bags("rows.csv", columns="x", **LABELS, **more),
    "gaussians": lambda **more: km.read_gaussians(
        "rows.csv", errors={"x": "error"}, columns="x", **LABELS, **more
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_subjects_are_groups_unless_that_is_switched_off(reader):
    READERS[reader]().save("grouped")
    groups = km.load("grouped").groups
    assert sorted(groups) == sorted([*PEOPLE.person] * 2)
    READERS[reader](group="none").save("ungrouped")
    assert km.load("ungrouped").groups is None


def test_the_summary_names_the_subject_and_another_can_be_chosen():
    assert "same 'person'" in READERS["column"]().summary["notes"][-1]
    assert set(READERS["column"](group="visit").groups) == {"1", "2"}


def test_visits_that_were_appended_apart_stay_together():
    for visit in (1, 2):
        bags = km.read_bags(f"visits/{visit}", name_pattern="{person}_{visit}", **LABELS)
        bags.save("bags", append=True)
    assert km.load("bags").groups.tolist() == [*PEOPLE.person] * 2


def test_a_later_visit_joins_its_subjects_group():
    rows = pd.read_csv("cells.csv")
    km.read_bags(rows, bag="sample", columns="x").save("bags")
    later = rows[rows.visit == 1].assign(sample=lambda rows: rows["person"] + "_3")
    km.read_bags(later, bag="sample", columns="x").save("bags", append=True)
    assert km.load("bags").groups[-8:].tolist() == PEOPLE.person.tolist()


def test_a_store_without_groups_gets_them_from_its_label_table_key():
    bags = READERS["column"](group="none")
    people = bags.meta["person"]
    bags = bags.with_table(bags.table.with_meta({"label_table_key": people}))
    del bags.recipe["subject"]
    bags.save("bags")
    assert km.load("bags").groups.tolist() == people.tolist()


def test_flags_regroup_a_store(cli):
    km.read_bags("cells.csv", bag="sample", columns="x", exclude="person").save("bags")
    samples = pd.read_csv("rows.csv").merge(PEOPLE)[["sample", "person", "status"]]
    samples.to_csv("samples.csv", index=False)
    cli("ingest bags --label-table samples.csv --label status -o labelled")
    assert km.load("labelled").groups.tolist() == samples.person.tolist()
    cli("ingest labelled --group visit -o by_visit")
    assert set(km.load("by_visit").groups) == {"1", "2"}
    cli("ingest labelled --group none -o ungrouped")
    assert km.load("ungrouped").groups is None


WHO = np.repeat(np.arange(40), 3)
TEXT = np.array([f"k{i}" for i in WHO], object)
RNG = np.random.default_rng(0)
CLASSES = (WHO < 20).astype(int)
RESPONSES = RNG.normal(size=40)[WHO]


@pytest.mark.parametrize(
    ("columns", "labels", "expected"),
    [
        ({"k": TEXT, "age": RNG.integers(20, 70, 40)[WHO]}, CLASSES, "k"),
        ({"k": WHO}, RESPONSES, "k"),
        ({"k": TEXT}, RESPONSES + RNG.normal(0, 0.5, 120), "k"),
        ({"donor": TEXT}, np.arange(120) % 3, "donor"),
        ({"slide": np.arange(120) // 3, "k": WHO // 2}, CLASSES, "k"),
        ({"k": TEXT}, RNG.normal(size=120), None),
        ({"eid": 1000 + WHO}, RESPONSES + RNG.normal(0, 0.2, 120), "eid"),
        ({"lipid": WHO}, WHO + RNG.normal(0, 3, 120), None),
        ({"patient": WHO // 20}, np.where(CLASSES, "ill", "well"), "patient"),
        ({"patient": WHO // 10}, RESPONSES[::30][WHO // 10], "patient"),
        ({"copy": CLASSES + 1, "site": WHO // 20, "batch": WHO // 10}, CLASSES, None),
        ({"stage": np.where(CLASSES, WHO % 5, -1)}, CLASSES, None),
        ({"copy": WHO * 2}, WHO, None),
        ({"person": TEXT}, TEXT, None),
    ],
)
def test_which_column_names_subjects(columns, labels, expected):
    assert subject_of_bags(columns, labels, None, ()) == expected


def test_patients_who_are_numbered_anew_at_each_site():
    rows = pd.DataFrame({"site": WHO // 20, "n": WHO % 20, "visit": np.arange(120) % 3})
    rows = rows.assign(x=RNG.normal(size=120), y=(WHO + WHO // 20) % 2)
    groups = km.read_bags(rows, bag="site,n,visit", label="y").groups
    assert pd.factorize(groups)[0].tolist() == WHO.tolist()


@pytest.mark.parametrize("reader", [km.read_bags, km.read_table])
@pytest.mark.parametrize("ids", [TEXT, WHO * 7])
def test_rows_are_grouped_by_ids_that_fix_the_label(reader, ids):
    rows = pd.DataFrame({"k": ids, "x": RNG.normal(size=120), "y": CLASSES})
    examples = reader(rows, label="y")
    assert examples.columns == ("x",)
    assert pd.factorize(examples.groups)[0].tolist() == WHO.tolist()
    assert reader(rows, label="y", group="none").groups is None


def test_a_measurement_that_decides_the_label_is_no_subject():
    score = RNG.integers(0, 30, 300)
    rows = pd.DataFrame({"score": score, "x": RNG.normal(size=300), "y": score > 12})
    table = km.read_table(rows, label="y")
    assert table.columns == ("score", "x")
    assert table.groups is None


@pytest.mark.parametrize("size", [3, 12])
def test_rows_are_grouped_by_named_subjects_whose_labels_are_alike(size):
    who = np.arange(120) // size
    y = RNG.normal(size=40)[who] + RNG.normal(0, 0.2, 120)
    rows = pd.DataFrame({"patient": [f"P{i}" for i in who], "x": RNG.normal(size=120), "y": y})
    table = km.read_table(rows, label="y")
    assert table.columns == ("x",)
    assert table.groups.tolist() == rows.patient.tolist()


ARRAYS = list(RNG.normal(size=(120, 2, 1)))
VISIT = np.arange(120) % 3


def named(pattern, *fields):
    return [pattern.format(*each) for each in zip(*fields, strict=True)]


@pytest.mark.parametrize(
    ("given", "labels", "is_grouped"),
    [
        ({"meta": {"patient": WHO, "notes": [[]] * 120}}, CLASSES, True),
        ({"ids": named("P{}_rep{}", WHO, VISIT)}, CLASSES, True),
        ({"ids": named("s{}r{}", WHO, VISIT)}, RESPONSES + RNG.normal(0, 0.2, 120), True),
        ({"ids": named("c{}_{}_{}", CLASSES, WHO % 20, VISIT)}, CLASSES, True),
        ({"ids": named("rep{}-P{}", VISIT, WHO)}, CLASSES, True),
        ({}, RESPONSES, True),
        ({}, (25 + 9 * RESPONSES).round(3), True),
        ({"ids": named("p{:03}", range(120))}, CLASSES, False),
        ({"ids": named("c{}_{}", CLASSES, np.arange(120) % 60)}, CLASSES, False),
        ({"ids": named("c{}_{}", WHO, VISIT)}, WHO, False),
        ({"ids": named("f{}_c{}_{}", VISIT, CLASSES, WHO)}, CLASSES, True),
        ({"ids": named("f{}_c{}_{}", VISIT, CLASSES, range(120))}, CLASSES, False),
        ({}, RNG.normal(size=120).round(1), False),
        ({}, RNG.integers(0, 6, 120) / RNG.integers(5, 12, 120), False),
        ({}, (100 / 2.0 ** (WHO // 4)).round(2), False),
        ({}, WHO / 3, False),
    ],
)
def test_subjects_are_found_where_labels_meet_bags(given, labels, is_grouped):
    groups = open_labelled(km.Bags.from_arrays(ARRAYS, **given), labels, None, None).groups
    if is_grouped:
        assert pd.factorize(groups)[0].tolist() == WHO.tolist()
    else:
        assert groups is None


def test_labels_that_come_later_find_subjects_unless_groups_are_settled():
    rows = pd.DataFrame({"bag": np.arange(120), "case": TEXT}).loc[np.arange(240) // 2]
    rows["x"] = RNG.normal(size=240)
    bags = km.read_bags(rows, bag="bag")
    assert open_labelled(bags, CLASSES, None, None).groups.tolist() == TEXT.tolist()
    assert open_labelled(bags, CLASSES, None, VISIT).groups.tolist() == VISIT.tolist()
    apart = km.read_bags(rows, bag="bag", group="none")
    assert open_labelled(apart, CLASSES, None, None).groups is None


def test_a_batch_that_is_a_covariate_is_no_subject():
    rows = pd.DataFrame({"bag": named("{}_{}", TEXT, VISIT), "run": TEXT, "plate": 100 + WHO})
    rows["y"] = RESPONSES + np.random.default_rng(1).normal(0, 0.5, 120)
    rows = rows.loc[np.arange(240) // 2].assign(x=np.random.default_rng(2).normal(size=240))
    bags = km.read_bags(rows, bag="bag", label="y")
    assert bags.groups.tolist() == TEXT.tolist()
    assert with_found_subjects(bags, ["Run"]).groups is None
    # A subject's name, a label that never varies, and the user's own groups all hold.
    for kept in (
        km.read_bags(rows.assign(donor=rows["run"]), bag="bag", label="y"),
        km.read_bags(rows.assign(y=RESPONSES[rows.index]), bag="bag", label="y"),
        km.read_bags(rows.assign(own=rows["run"]), bag="bag", label="y", group="own"),
    ):
        assert with_found_subjects(kept, ["run"]).groups.tolist() == TEXT.tolist()


def test_compared_bags_are_grouped_by_their_subjects():
    bags = km.Bags.from_arrays(ARRAYS, labels=CLASSES, meta={"k": TEXT})
    assert prepare_sides(bags, None, ()).sides[0].groups.tolist() == TEXT.tolist()
    assert prepare_sides(bags[:60], bags[60:], ()).sides[1].groups.tolist() == TEXT[60:].tolist()
    assert len(set(prepare_sides(regrouped(bags, "none"), None, ()).sides[0].groups)) == 120


def test_a_frame_and_its_labels_are_read_together():
    frame = pd.DataFrame({"k": TEXT, "x": RNG.normal(size=120)})
    assert open_labelled(frame, CLASSES > 0, None, None).groups.tolist() == TEXT.tolist()
    numbered = frame[["x"]].reset_index()
    with pytest.warns(km.KmedistWarning, match="'index'"):
        model = km.SMMClassifier(C=1, calibrate=False).fit(numbered, CLASSES)
    scores = model.decision_function(numbered)
    np.testing.assert_allclose(scores, model.decision_function(frame[["x"]]))


@pytest.mark.parametrize(("folder", "n_groups"), [("{who}", 8), ("{status}", None)])
def test_a_folder_for_each_person_is_a_group(folder, n_groups):
    labels = pd.DataFrame({"file": named("n{}", range(32)), "y": np.arange(32) // 16})
    for i, (name, status) in enumerate(labels.to_numpy()):
        path = Path("tree", folder.format(who=f"P{i // 4}", status=status), f"{name}.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"x\n{i}.5\n0.25\n")
    bags = km.read_bags("tree", label_table=labels, label="y")
    groups = open_labelled(bags, None, None, None).groups
    assert (None if groups is None else len(set(groups))) == n_groups
