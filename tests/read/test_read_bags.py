import numpy as np
import pandas as pd
import pytest

import kmedist as km
from tests.reference import long_table, spread_bags


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", None])
def test_rows_in_any_order(suffix, tmp_path):
    source = frame = long_table(spread_bags(0, 6)).sample(frac=1, random_state=0)
    if suffix:
        source = tmp_path / f"data.{suffix}"
        frame.to_parquet(source) if suffix == "parquet" else frame.to_csv(source, index=False)
    read = km.read_bags(source, bag="bag", label="label")
    read.save(tmp_path / "bags")
    for bags in (read, km.load(tmp_path / "bags")):
        assert bags.columns == ("u", "v")
        assert bags.ids.tolist() == frame.bag.unique().tolist()
        for points, name, label in zip(bags, bags.ids, bags.labels, strict=True):
            np.testing.assert_array_equal(points, frame[frame.bag == name][["u", "v"]])
            assert {label} == set(frame[frame.bag == name].label)
        np.testing.assert_array_equal(
            frame[["u", "v"]].to_numpy()[np.asarray(bags.gather("source_rows"))], bags.samples
        )


def test_every_role(read):
    bags = read(
        "id,x,w,site\n007,1,1,a\n7,2,5,b\nNA,3,1,b\n007,4,3,a\n",
        "y,id,count\n1,NA,3\n0,7,2\n9,other,9\n1,007,0.5\n",
        label="y", weight="w", group="site", bag_weight="count",
    )  # fmt: skip
    assert (bags.ids.tolist(), bags.columns) == (["007", "7", "NA"], ("x",))
    assert (bags.labels.tolist(), bags.groups.tolist()) == ([1, 0, 1], ["a", "b", "b"])
    assert (bags.weights.tolist(), bags.bag_weights.tolist()) == ([0.25, 0.75, 1, 1], [0.5, 2, 3])


def test_numeric_ids_match_a_text_label_table():
    labels = pd.DataFrame({"id": ["2", "1"], "y": ["b", "a"]})
    bags = km.read_bags(
        pd.DataFrame({"id": [1, 2], "x": [0, 1]}), bag="id", label="y", label_table=labels
    )
    assert bags.labels.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,x,y\na,1,p\na,2,q\n", {"label": "y"}, "'a' has more than one value.*'p', 'q'"),
        ("id,x,y\na,1,p\nb,2,\n", {"label": "y"}, "no label for bag 'b'"),
        ("id,x\na,1\nb,2\n", {"label": "y", "labels": "id,y\na,p\n"}, "no label for bag 'b'"),
        (
            "id,x\na,1\n",
            {"label": "y", "labels": "id,y\na,p\na,q\n"},
            "'a' has more than one value",
        ),
        ("id,x\na,1\n", {"labels": "id,y\na,p\n"}, "--label"),
        (
            "id,x,z\na,1,2\nb,,3\n",
            {"missing": "refuse"},
            "data.csv, line 3: column 'x' has a missing",
        ),
        ("id,x\na,1\nb,inf\n", {}, "line 3: column 'x' has an infinite"),
        ("id,x,w\na,1,2\na,2,2\nb,3,5\n", {"weight": "w"}, "--bag-weight"),
        ("id,x,w\na,1,2\na,2,-2\n", {"weight": "w"}, "line 3: column 'w' has the negative"),
        ("id,x\na,1\na,2\na,oops\n", {}, "'x' holds 'oops'"),
        ("id,x\na,1\n,2\n", {}, "blank"),
        ("id,x\n,1\n,2\n", {"missing": "drop"}, "'id' of .* is blank in every row"),
        ("id,x\na,1\n", {"bag": "person"}, "no bag column 'person'.*'id', 'x'"),
        ("id,x,y\na,1,1\n", {"label": "y", "columns": ["x", "y"]}, "another role"),
        ("id,x,x\na,1,2\n", {}, "two columns named 'x'"),
        ("id,x\n", {}, "no rows"),
        ("", {}, "data.csv"),
    ],
)
def test_bad_files_are_named(read, text, options, message):
    with pytest.raises(km.KmedistError, match=message):
        read(text, **options)
