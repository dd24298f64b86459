"""Matching a label table to the bags, and typing what it says of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.read.bag_names import IdMatcher
from kmedist.read.options import ReadOptions
from kmedist.read.relabel import relabel

MICE = [7, 3, 9, 1, 5, 2, 8, 4, 6, 10]
DIETS = ["lean"] * 5 + ["fat"] * 5
BY_MOUSE = [DIETS[MICE.index(mouse)] for mouse in range(1, 11)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Write a folder with a small table under each name, and return its path."""
    monkeypatch.chdir(tmp_path)

    def files(names, folder="bags"):
        Path(folder).mkdir()
        for i, name in enumerate(names):
            Path(folder, name).write_text(f"x\n{i}.5\n0.25\n")
        return folder

    return files


def rows_of(ids, **columns):
    """A long table with two rows for each id."""
    table = pd.DataFrame({"id": ids, **columns}).loc[np.arange(2 * len(ids)) // 2]
    return table.assign(x=np.random.default_rng(0).normal(size=len(table)))


def diets(**columns):
    table = pd.DataFrame({**columns, "diet": DIETS})
    rows = rows_of(range(1, 11)).rename(columns={"id": "who"})
    return km.read_bags(rows, bag="who", label_table=table, label="diet").labels


@pytest.mark.parametrize(
    "columns",
    [
        {"No": range(1, 11), "mouse": [*MICE[:-1], 12]},
        {"No": range(1, 11), "tag": [*MICE[:-1], 12]},
        {"No": range(1, 11), "tag": MICE},
        {"No": range(1, 11), "mouse": [f"M{mouse:02}" for mouse in MICE]},
        {"No": [*range(10, 0, -1)], "tag": [*MICE[:-1], None]},
        {"sample": range(1, 11), "mouse": MICE},
        {"ID": range(1, 11), "tag": [*MICE[:-1], 12]},
        {"No": range(1, 11), "mouse": [*MICE[:-1], 6]},
    ],
)
def test_a_counter_is_not_taken_for_the_key(columns):
    with pytest.raises(km.KmedistError, match=f"'{[*columns][1]}'.* could each hold the ids"):
        diets(**columns)


def test_a_name_tells_the_key_from_a_counter():
    assert diets(No=range(1, 11), mouse=MICE).tolist() == BY_MOUSE
    assert diets(mouse=range(1, 11), rank=MICE).tolist() == DIETS
    assert diets(No=range(1, 11), cage=[1, 2, 3, 4, 5] * 2).tolist() == DIETS
    assert diets(No=range(1, 11), mouse=range(101, 111)).tolist() == DIETS


def test_an_unnamed_column_of_text_may_be_the_key(read):
    assert read("id,x\na,1\nb,2\n", ",y\nb,p\na,q\n", label="y").labels.tolist() == ["q", "p"]


@pytest.mark.parametrize(
    ("ids", "entries", "are_files", "expected"),
    [
        ("s0 s1", "s1.svs s0.SVS", True, [1, 0]),
        ("s0 s1", r"D:\scans\s1.ome.tiff scans/s0.nii.gz", True, [1, 0]),
        ("s0.svs s1.svs", "s1 s0", True, [1, 0]),
        ("s0.svs s1.svs", "s1.ndpi s0.tif", True, [1, 0]),
        ("s0.ab1 s1.cd2", "s1.cd2.svs s0.ab1.svs", True, [1, 0]),
        ("s0.png s1.png", "s1 s0", False, [1, 0]),
        ("s0 s1", "s1.svs s0.svs", False, [1, 0]),
        ("P01 P02", "p02 p01", False, [1, 0]),
        ("a A", "A b", False, [1, -1]),
        ("p1.pre p2.post", "p1.pre p2.pre", True, [0, -1]),
        ("t.001 t.002", "t.003 t", True, [-1, -1]),
        ("2023/01 2023/02", "2024/01 2024/02", False, [-1, -1]),
        ("a@x.com b@x.com", "a@x.com b@x.org", False, [0, -1]),
        ("007 8", "7 8.0", False, [-1, 1]),
    ],
)
def test_ids_match_loosely_only_where_that_leaves_no_doubt(ids, entries, are_files, expected):
    matcher = IdMatcher(np.array(ids.split(), object), are_files)
    assert matcher.positions(np.array(entries.split(), object)).tolist() == expected


def test_a_table_may_name_the_scans_that_files_were_made_from(files):
    table = pd.DataFrame({"scan": ["s1.svs", "s0.svs", "s2.svs"], "y": [1, 0, 1]})
    bags = km.read_bags(files(["s0.csv", "s1.csv"]), label_table=table, label="y")
    assert bags.labels.tolist() == [0, 1]
    assert len(bags.table.absent) == 1


def test_the_fields_of_a_pattern_are_a_key_together(files):
    table = pd.DataFrame({"person": list("aab"), "visit": [2, 1, 1], "y": list("pqr")})
    folder = files(["a_1.csv", "a_2.csv", "b_1.csv"])
    bags = km.read_bags(folder, name_pattern="{person}_{visit}", label_table=table, label="y")
    assert bags.labels.tolist() == list("qpr")


SLIDES = pd.DataFrame({"slide": ["s0", "s1", "s2", "s3"], "case": list("baab"), "y": [1, 0, 0, 1]})


@pytest.mark.parametrize("form", ["files", "pattern", "column", "renamed column"])
def test_a_column_of_the_label_table_may_name_the_bags(files, form):
    options = {"bag": "case", "label_table": SLIDES, "label": "y"}
    if form == "files":
        bags = km.read_bags(files(SLIDES.slide + ".csv"), **options)
    elif form == "pattern":
        bags = km.read_bags(files(SLIDES.slide + "_x.csv"), name_pattern="{slide}_x", **options)
    elif form == "column":
        bags = km.read_bags(rows_of(SLIDES.slide).rename(columns={"id": "slide"}), **options)
    else:
        bags = km.read_bags(rows_of(SLIDES.slide), label_key="id=slide", **options)
    assert (bags.ids.tolist(), bags.sizes.tolist()) == (["b", "a"], [4, 4])
    assert (bags.labels.tolist(), bags.columns) == ([1, 0], ("x",))


def test_a_file_that_the_table_gives_no_bag_is_named_or_dropped(files):
    folder = files([*(SLIDES.slide + ".csv"), "s9.csv"])
    options = {"bag": "case", "label_table": SLIDES, "label": "y"}
    with pytest.raises(km.KmedistError, match="no 'case' for 's9'"):
        km.read_bags(folder, **options)
    assert km.read_bags(folder, missing="drop", **options).sizes.tolist() == [4, 4]
    with pytest.raises(km.KmedistError, match="Bag 'a' has more than one value in column 'y'"):
        km.read_bags(folder, missing="drop", **options | {"label_table": SLIDES.assign(y=range(4))})


@pytest.mark.parametrize("extension", [".txt", ".dat", ""])
@pytest.mark.parametrize("pattern", [None, "{id}_1"])
def test_a_listed_file_is_read_whatever_its_extension(files, extension, pattern):
    end = "_1" if pattern else ""
    folder = files([f"a{end}.csv", f"b{end}.csv", f"c{end}{extension}", "notes.pdf"])
    table = pd.DataFrame({"id": list("abc"), "y": [0, 1, 2]})
    bags = km.read_bags(folder, name_pattern=pattern, label_table=table, label="y")
    assert bags.labels.tolist() == [0, 1, 2]


def labels_of(words, where, **options):
    """Read labels from a label table, from the bags' rows, or from rows that stand alone."""
    ids = [f"b{i}" for i in range(len(words))]
    if where == "table":
        options |= {"bag": "id", "label_table": pd.DataFrame({"id": ids, "y": words})}
        return km.read_bags(rows_of(ids), label="y", **options).labels.tolist()
    if where == "bags":
        return km.read_bags(rows_of(ids, y=words), bag="id", label="y", **options).labels.tolist()
    rows = rows_of(ids, y=words)[::2].drop(columns="id")
    return km.read_bags(rows, label="y", **options).labels.tolist()


PLACES = ["table", "bags", "rows"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("ill,Ill.,ill,not ill,not  ill,not ill", "ill,ill,ill,not ill,not ill,not ill"),
        ("Stage II,StageII,stage\u00a0ii,Stage I", "Stage II,Stage II,Stage II,Stage I"),
        ("ill,ill,\x1b[32mill\x1b[0m,i\u200bll,well", "ill,ill,ill,ill,well"),
        ("M,M,m,F", "M,M,M,F"),
        ("A,B,C,D,D,d", "A,B,C,D,D,D"),
        ("AA,Aa,aa", None),
        ("AABb,AaBb,aabb", None),
        ("a,A,b,B,c,C,d,D", None),
        ("1,2,3,other", None),
    ],
)
def test_each_class_has_one_spelling(where, words, expected):
    assert labels_of(words.split(","), where) == (expected or words).split(",")


def test_new_labels_are_spelled_as_a_models_classes():
    old = km.read_bags(rows_of(range(6), y=["ill", "well"] * 3), bag="id", label="y")
    model = km.SMMClassifier(C=1, calibrate=False).fit(old)
    for where in ("table", "bags"):
        assert labels_of(["ILL", "ILL", "Well"], where, like=model) == ["ill", "ill", "well"]
    carried = km.read_bags(rows_of(range(2), y=["ILL", "Well"]), like=model)
    assert carried.meta["y"].tolist() == ["ill", "well"]


def test_two_rows_of_one_bag_may_spell_its_label_differently(read):
    bags = read("id,x\na,1\nb,2\n", "id,y\na,ill\na,Ill\nb,well\n", label="y")
    assert bags.labels.tolist() == ["ill", "well"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    "words",
    [
        ["<0.5", "1.5", "2.5"],
        ["unknown", *map(str, range(20, 60))],
        ["pending", *["0", "1"] * 10],
        ["<1", "<2", "<3", *["4.5", "5.5"] * 20],
        [f"${i}.50" for i in range(30)],
    ],
    ids=lambda words: words[0],
)
def test_a_stray_word_among_numeric_labels_is_refused(where, words):
    with pytest.raises(km.KmedistError, match="--na-values") as refusal:
        labels_of(words, where)
    assert repr(words[0]) in str(refusal.value)


def test_dates_of_a_label_table_take_a_format(read):
    table = "id,y,seen\na,0,22/02/23\nb,1,\n"
    bags = read("id,x\na,1\nb,2\n", table, label="y", dates="seen=%d/%m/%y")
    assert bags.meta["seen"].fillna("").tolist() == ["2023-02-22", ""]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    "table",
    [
        {"person": ["d", "c"], "y": ["q", "p"]},
        {"renamed": ["d", "c"], "y": ["q", "p"]},
        {"person": ["d_1", "c_1", "c_2"], "y": ["q", "p", "p"]},
        {"file": ["d_1.csv", "c_1.csv", "c_2.csv"], "y": ["q", "p", "p"]},
    ],
)
def test_a_new_table_is_matched_with_as_much_of_the_earlier_key_as_applies(files, table, is_stored):
    old = km.read_bags(
        files(["a_1.csv", "b_1.csv"], "old"),
        name_pattern="{person}_{visit}",
        label_table=pd.DataFrame({"person": ["a", "b"], "y": ["p", "q"]}),
        label_key="person",
        label="y",
    )
    folder = files(["c_1.csv", "c_2.csv", "d_1.csv"])
    options = {"label_table": pd.DataFrame(table), "label": "y"}
    if is_stored:
        new = relabel(km.read_bags(folder), ReadOptions.from_arguments(**options), old.recipe)
    else:
        new = km.read_bags(folder, like=old, **options)
    assert new.labels.tolist() == ["p", "p", "q"]


@pytest.mark.parametrize(
    ("dates", "first", "later"),
    [
        ("seen=%d/%m/%y", "01/02/23", "03/04/23"),
        ("seen", "21/02/2023", "03/04/2023"),
        ("seen=spreadsheet", "44979", "2023-04-03"),
    ],
)
def test_a_new_label_tables_dates_are_read_as_the_first_ones_were(read, dates, first, later):
    rows = "id,x\na,1\na,2\nb,5\nb,3\n"
    bags = read(rows, f"id,y,seen\na,0,{first}\nb,1,\n", label="y", dates=dates)
    new = read(rows, f"id,seen\na,{later}\nb,\n", like=bags)
    assert new.meta["seen"].iloc[0] == "2023-04-03"


def test_new_data_is_asked_for_the_label_table_that_named_the_bags(read):
    rows = "slide,x\na,1\na,2\nb,5\nb,3\n"
    bags = read(rows, "slide,case,y\na,c1,0\nb,c2,1\n", bag="case", label="y")
    with pytest.raises(km.KmedistError, match="no bag column 'case'.*--label-table"):
        read(rows, bag=None, like=bags)
