"""Text stays text, booleans stay booleans, and vectors are measurements."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km

FRAME = pd.DataFrame(
    {
        "id": list("aabbccdd"),
        "x": [0.5, 2, 1, 7, 3, 4.5, 0, 9],
        "cluster": np.repeat(["0", "1", "1.1", "1.10"], 2),
        "ill": np.repeat([True, False, True, False], 2),
    }
)


@pytest.fixture(params=["frame", "parquet"])
def typed(request, tmp_path):
    def typed(frame):
        if request.param == "frame":
            return frame
        frame.to_parquet(tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return typed


def test_kept_columns_keep_their_types_through_a_store(typed, tmp_path):
    frame = FRAME.assign(seen=[True, None] * 4)
    km.read_bags(typed(frame), bag="id", keep="cluster,ill,seen").save(tmp_path / "s")
    kept = {name: np.asarray(values) for name, values in km.load(tmp_path / "s").kept.items()}
    assert kept["cluster"].tolist() == FRAME["cluster"].tolist()
    assert (kept["ill"].dtype, kept["ill"].tolist()) == (bool, FRAME["ill"].tolist())
    assert kept["seen"].tolist() == ["true", ""] * 4


@pytest.mark.parametrize("label", ["ill", "cluster"])
def test_labels_and_meta_keep_their_types(label, typed):
    people = FRAME[::2].drop(columns="x")
    in_data = km.read_bags(typed(FRAME), bag="id", label=label, columns="x")
    in_table = km.read_bags(FRAME[["id", "x"]], bag="id", label=label, label_table=typed(people))
    rows = km.read_table(typed(FRAME), label=label, columns="x")
    for labels in (in_data.labels, in_table.labels, rows.labels[::2]):
        assert list(map(repr, labels.tolist())) == list(map(repr, people[label].tolist()))
    [other] = in_table.meta
    assert list(map(repr, in_table.meta[other].tolist())) == list(map(repr, people[other].tolist()))


def test_a_model_of_true_and_false_as_text_still_scores_booleans():
    written = FRAME.assign(ill=FRAME["ill"].astype(str).str.lower())
    bags = km.read_bags(written, bag="id", label="ill", columns="x")
    model = km.SMMClassifier(C=1, calibrate=False).fit(bags)
    assert model.score(km.read_bags(FRAME, label="ill", like=model)) == model.score(bags)


def test_an_infinite_label_is_named(read):
    text = "id,y,x\na,0.5,1\nb,inf,5\nc,2,3\n"
    with pytest.raises(km.KmedistError, match="'b' has the label inf"):
        read(text, label="y")
    assert read(text, label="y", na_values="inf", missing="drop").labels.tolist() == [0.5, 2]


def test_a_column_of_vectors_is_measurements(typed):
    vectors = np.random.default_rng(0).normal(size=(8, 3))
    frame = FRAME[["id", "x"]].assign(v=list(vectors), ragged=[[1], [1, 2]] * 4)
    bags = km.read_bags(typed(frame), bag="id")
    assert (bags.columns, list(bags.summary["left_out"])) == (
        ("x", "v_1", "v_2", "v_3"),
        ["ragged"],
    )
    np.testing.assert_array_equal(
        km.read_bags(typed(frame), bag="id", columns="v").samples, vectors
    )
    assert km.read_bags(typed(frame), bag="id", exclude="v").columns == ("x",)
    frame["v"] = [None, *vectors[1:]]
    dropped = km.read_bags(typed(frame), like=bags, missing="drop")
    np.testing.assert_array_equal(dropped.samples, bags.samples[1:])


def test_a_late_vector_of_another_length_is_named(typed):
    with pytest.raises(km.KmedistError, match="row 601: column 'v' has 1 numbers"):
        km.read_table(typed(pd.DataFrame({"v": [[1.0, 2.0]] * 600 + [[3.0]]})))


def test_new_data_has_the_types_of_the_earlier_data(read):
    text = FRAME.assign(cluster="7").to_csv(index=False)
    options = {"columns": "x", "keep": "cluster,ill"}
    # Read from text, these kept columns are numbers and words.
    later = km.read_bags(FRAME.assign(cluster="7"), like=read(text, **options), **options)
    assert (later.kept["cluster"][0], later.kept["ill"][0]) == (7, "true")
    typed = km.read_bags(FRAME, bag="id", label="ill", columns="x")
    labels = read(text, label="ill", like=typed).labels
    assert (labels.dtype, labels.tolist()) == (bool, typed.labels.tolist())


@pytest.mark.parametrize(
    ("words", "options", "are_codes"),
    [
        (["01234", "90210", "02139"], {}, True),
        (["001", "002", "010"], {}, True),
        (["01234", "90210", "02139"], {"columns": "z"}, False),
        ([f"{10 * i * 7 % 360:03}" for i in range(36)], {}, False),
    ],
)
def test_recurring_digits_with_leading_zeros_are_codes(read, words, options, are_codes):
    values = np.random.default_rng(0).choice(words, 200)
    bags = read("id,z\n" + "".join(f"b{i // 50},{z}\n" for i, z in enumerate(values)), **options)
    assert bags.columns == (tuple(f"z={word}" for word in sorted(words)) if are_codes else ("z",))
