"""Files in which a wrong guess would go unnoticed."""

import shutil

import numpy as np
import pandas as pd
import pytest

import kmedist as km

DATA = "id,x\na,1.5\nb,2.5\n"
ROWS = "a,1,2\nb,3,4\nb,2,2\n"


@pytest.fixture
def folder(tmp_path):
    def folder(**texts):
        (tmp_path / "bags").mkdir()
        for name, text in texts.items():
            (tmp_path / "bags" / f"{name}.csv").write_text(text)
        return tmp_path / "bags"

    return folder


def test_a_first_row_of_missing_values_is_no_header(read):
    assert read("c,NA,NA\n" + ROWS, names="id,x,y", missing="impute").ids.tolist() == [
        "c",
        "a",
        "b",
    ]


@pytest.mark.parametrize("first", ["c,oops,2\n", "a,oops,ugh\n"])
def test_a_first_row_with_a_stray_word_is_not_skipped(read, first):
    with pytest.raises(km.KmedistError, match="--header 0"):
        read(first + ROWS, names="id,x,y")
    with pytest.raises(km.KmedistError, match="line 1: column 'x' holds 'oops'"):
        read(first + ROWS, names="id,x,y", header=0)


@pytest.mark.parametrize("rule", [",-,-", "---,---,---"])
def test_dashes_under_the_header_are_no_row(read, rule):
    assert len(read(f"id,x,y\n{rule}\n{ROWS}").samples) == 3


def test_na_values_add_to_the_usual_ones(read):
    text = "id,x,t\na,1,u\nb,-999,v\nc,3,NA\nd,2,v\nd,5,v\n"
    assert read(text, na_values="-999", missing="drop").columns == ("x", "t=u", "t=v")
    assert read(text, label="t", na_values="-999", missing="drop").labels.tolist() == ["u", "v"]
    assert read(text, label="t", na_values="-999,", missing="drop").labels.tolist() == [
        "u",
        "NA",
        "v",
    ]
    assert read(
        DATA, "id,t\na,-999.0\nb,2.5\n", label="t", na_values="-999", missing="drop"
    ).ids.tolist() == ["b"]


@pytest.mark.parametrize(
    ("text", "labels", "decimal", "expected"),
    [
        ("id;x;t\na;1,5;1,250\nb;3,2;2,125\n", None, None, [1.25, 2.125]),
        ("id;x;t\na;1,5;1.250\nb;3,2;980\n", None, None, [1250, 980]),
        (DATA, "id;t;z\na;1.250;1,5\nb;980;2,5\n", None, [1250, 980]),
        (DATA, 'id,t\na,"1,250.5"\nb,40%\n', None, [1250.5, 0.4]),
        ("id;x\na;1,5\nb;2\n", "id,t\na,1.250\nb,2.125\n", ",", [1.25, 2.125]),
        ("id;x\na;1,5\nb;2\n", "id;t\na;1.250\nb;980\n", ",", [1250, 980]),
        ("id;x\na;1,5\nb;2\n", "id\tt\na\t1,250\nb\t2\n", ",", [1.25, 2]),
    ],
)
def test_labels_have_the_decimal_mark_of_their_own_file(read, text, labels, decimal, expected):
    assert read(text, labels, label="t", decimal=decimal).labels.tolist() == expected


def test_a_last_row_named_total_is_data_unless_it_adds_up(read):
    text = "id,x\nAral,0\nBP,3\nEsso,4\nShell,5\nTotal,"
    assert len(read(text + "4\n")) == 5
    with pytest.warns(km.KmedistWarning, match="footer"):
        assert len(read(text + "12\n")) == 4


def test_an_earlier_decimal_mark_settles_only_open_cases(read):
    first = read("id;x\na;1,5\n", decimal=",")
    assert read(DATA, like=first).samples.tolist() == [[1.5], [2.5]]
    assert read("id;x\na;1.500\n", like=first).samples.tolist() == [[1500]]
    with pytest.raises(km.KmedistError, match="--decimal"):
        read("id,x\na,1.500\n", like=first)


def test_a_file_that_shows_no_decimal_mark_takes_its_fellows(folder):
    assert km.read_bags(folder(a="x;y\n1,5;1.234\n", b="x;y\n1.234;2.345\n"))[1].tolist() == [
        [1234, 2345]
    ]


def test_true_numbers_beside_text_with_decimal_commas(tmp_path):
    pytest.importorskip("openpyxl")
    pd.DataFrame({"x": ["1,5", "2,5"], "y": [1.234, 2.125]}).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    assert km.read_bags(tmp_path / "a.xlsx").samples.tolist() == [[1.5, 1.234], [2.5, 2.125]]


def test_codes_that_passed_through_floats(read):
    assert read("id,x\n1,5\n2,3\n", "id,t\n2.0,v\n1.0,u\n", label="t").labels.tolist() == ["u", "v"]
    assert read("id,c\na,1\nb,2.0\nb,1.0\n", categorical="c").columns == ("c=1", "c=2")
    with pytest.raises(km.KmedistError, match="none of the ids"):
        read("id,x\n007,5\n", "id,t\n7.0,u\n", label="t")


def test_the_summary_points_out_a_bag_named_na(read):
    assert "'NA' names a bag (2 rows)" in read("id,x\nNA,1\na,2\nNA,4\n").summary["notes"][-1]


def test_values_of_dropped_rows_do_not_count_as_imputed(read):
    assert read("id,x,y\na,1,2\n,NA,3\na,NA,4\n", missing="impute").summary["n_imputed"] == 1


def test_padding_is_no_part_of_an_id(read):
    assert read("id,x\na\0,1\na,2\n").ids.tolist() == ["a"]


def test_dates_with_the_month_in_words_are_left_out(read):
    assert read('id,d,x\na,3 Jan 2024,2\nb,"March 4, 2024",3\na,3 Jan 2024,4\n').columns == ("x",)


def test_remarks_in_one_file_are_left_out(folder):
    bags = km.read_bags(folder(a="x\n1\n", b="x,note\n1,ok\n3,odd\n2,ok\n"))
    assert bags.summary["left_out"] == {"note": "text that only some files have"}


def test_narrow_arrays_beside_the_main_one(tmp_path):
    values = np.arange(15.0).reshape(3, 5) ** 2
    coords = np.array([[0, 1], [2, 3], [4, 5]])
    np.savez(tmp_path / "a.npz", X=values, coords=coords, bag=list("aab"), y=[[0], [0], [1]])
    np.savez(tmp_path / "new.npz", X=values, bag=list("ccd"))
    bags = km.read_bags(tmp_path / "a.npz", entry="X", bag="bag", label="y", keep="coords_*")
    assert (bags.labels.tolist(), bags.kept["coords_2"].tolist(), len(bags.columns)) == (
        [0, 1],
        [1, 3, 5],
        5,
    )
    assert km.read_bags(tmp_path / "new.npz", like=bags).ids.tolist() == ["c", "d"]


def test_a_tar_archive_is_named_as_one(folder):
    path = folder(a=DATA)
    with pytest.raises(km.KmedistError, match="tar archive"):
        km.read_bags(shutil.make_archive(str(path), "gztar", path))
