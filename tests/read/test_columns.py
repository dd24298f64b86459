import numpy as np
import pandas as pd
import pytest

import kmedist as km
from tests.reference import long_table, real_data, spread_bags


def test_choosing_and_keeping(read, tmp_path):
    text = "id,CD3,CD4,mass [kg],px,barcode\na,1,2,3,4,007\nb,5,6,7,8,x\na,9,1,2,3,008\n"
    assert read(text, columns="cd*,mass [kg]", exclude="CD4").columns == ("CD3", "mass [kg]")
    read(text, keep=["px", "barcode"]).save(tmp_path / "bags")
    bags = km.load(tmp_path / "bags")
    assert bags.columns == ("CD3", "CD4", "mass [kg]")
    assert {k: np.asarray(v).tolist() for k, v in bags[:1].kept.items()} == {
        "px": [4, 3],
        "barcode": ["007", "008"],
    }
    with pytest.raises(km.KmedistError, match="no column 'CD9\\*'"):
        read(text, exclude="CD9*")


def test_text_is_encoded_or_left_out(read, small_parts):
    rows = [
        f"b{i % 5},{'MF'[i % 2]},n{i // 2},2024-01-0{1 + i % 3},,{i % 3},{'hm' * (i == 5)}"
        for i in range(3000)
    ]
    bags = read("\n".join(["id,sex,name,day,blank,code,note", *rows]), categorical="code")
    assert bags.columns == ("sex=F", "sex=M", "code=0", "code=1", "code=2")
    assert bags[1][0].tolist() == [1, 0, 0, 1, 0]
    assert set(bags.summary["left_out"]) == {"name", "day", "blank", "note"}


def test_numbers_that_begin_late_are_not_taken_for_text(read):
    rows = [f"a,{i / 2},{i / 4 if i > 700 else ''}" for i in range(2000)]
    assert read("\n".join(["id,x,y", *rows]), missing="drop").samples[0].tolist() == [350.5, 175.25]


def test_missing_values(read):
    text = "id,x,y\na,1,NA\na,2,4\nb,-999,6\nc,#N/A,8\n,5,5\n"
    with pytest.raises(km.KmedistError, match="line 2: column 'y'.*--missing"):
        read(text, missing="refuse")
    dropped = read(text, missing="drop", na_values="-999")
    assert (dropped.samples.tolist(), dropped.gather("source_rows").tolist()) == ([[2, 4]], [1])
    assert (dropped.summary["n_dropped_rows"], dropped.summary["n_dropped_bags"]) == (4, 2)
    filled = read(text, missing="impute", na_values="-999")
    assert (filled.samples.tolist(), filled.summary["n_imputed"]) == (
        [[1, 6], [2, 4], [1.5, 6], [1.5, 8]],
        3,
    )
    assert read("id,y,x\nd,,7\n", like=filled).samples.tolist() == [[7, 6]]


def test_a_missing_label_is_no_class(read):
    text = "id,x,y\na,1,EU\nb,2,NA\n"
    with pytest.raises(km.KmedistError, match="no label for bag 'b'"):
        read(text, label="y")
    assert read(text, label="y", missing="drop").ids.tolist() == ["a"]
    assert read(text, label="y", na_values="").labels.tolist() == ["EU", "NA"]


@pytest.mark.filterwarnings("ignore:The new bags are unlike")
def test_transforms_and_categories_are_applied_again_at_prediction():
    frame = long_table(spread_bags(0, 12)).assign(kind=lambda rows: np.where(rows.u > 0, "p", "q"))
    train = km.read_bags(frame, bag="bag", label="label", transform="u=arcsinh:0.5")
    np.testing.assert_allclose(train.samples[:, 0], np.arcsinh(frame.u / 0.5))
    model = km.SMMClassifier(C=1).fit(train)
    new = frame[frame.kind == "p"]
    by_hand = [
        np.c_[np.arcsinh(2 * b.u), b.v, b.u * 0 + 1, b.u * 0]
        for _, b in new.groupby("bag", sort=False)
    ]
    with pytest.warns(km.KmedistWarning, match="taken as transformed already"):
        expected = model.decision_function(by_hand)
    for bags in (
        km.read_bags(new, like=model),
        km.read_bags(new, bag="bag", label="label", categorical="kind"),
    ):
        np.testing.assert_allclose(model.decision_function(bags), expected, atol=1e-5)
    with pytest.raises(km.KmedistError, match="transform"):
        model.predict(km.read_bags(frame, bag="bag", label="label", transform="arcsinh:9"))
    with pytest.warns(km.KmedistWarning, match="'r', which the earlier"):
        km.read_bags(new.assign(kind="r"), like=model)
    with pytest.raises(km.KmedistError, match="no log1p"):
        km.read_bags(frame, bag="bag", transform="log1p")


def test_fields_in_file_names(tmp_path):
    for i, name in enumerate(("007_1", "007_2", "7_1")):
        (tmp_path / f"{name}.csv").write_text(f"x\n{i}.5\n")
    labels = pd.DataFrame({"subject": ["7", "007"], "y": ["p", "q"]})
    options = {"name_pattern": "{person}_{replicate}", "label": "y", "label_table": labels}
    merged = km.read_bags(tmp_path, bag="person", **options)
    assert (merged.ids.tolist(), merged.sizes.tolist(), merged.labels.tolist()) == (
        ["007", "7"],
        [2, 1],
        ["q", "p"],
    )
    apart = km.read_bags(tmp_path, group="person", label_key="person", **options)
    assert (apart.groups.tolist(), apart.labels.tolist(), apart.columns) == (
        ["007", "007", "7"],
        list("qqp"),
        ("x",),
    )
    (tmp_path / "a_b_1.csv").write_text("y\n1\n")
    with pytest.raises(km.KmedistError, match="in two ways"):
        km.read_bags(tmp_path, **options)
    with pytest.raises(km.KmedistError, match="lacks the column"):
        km.read_bags(tmp_path)


def test_an_unnamed_index_is_never_the_guessed_key(read):
    text = "id,x\n1,0.5\n2,1.5\n"
    assert read(text, ",who,y\n1,2,p\n2,1,q\n", label="y").labels.tolist() == ["q", "p"]
    with pytest.raises(km.KmedistError, match="--label-key"):
        read(text, ",y\n1,p\n2,q\n", label="y")
    with pytest.raises(km.KmedistError, match="could each"):
        read(text, "a,b,y\n1,2,p\n2,1,q\n", label="y")
    assert read(text, ",y\n1,p\n2,q\n", label="y", label_key="Unnamed: 0").labels.tolist() == [
        "p",
        "q",
    ]


def test_gaussians_and_plain_tables():
    frame = pd.DataFrame(
        {
            "name": ["a", "b", "c"],
            "u": [1.0, 2, 3],
            "su": [0.5, 2, None],
            "g": 4.0,
            "z": [0.5, 1, 2],
        }
    )
    stars = km.read_gaussians(frame, errors={"u": "su"}, bag="name", label="z", missing="drop")
    assert (stars.ids.tolist(), stars.columns, stars.labels.tolist()) == (
        ["a", "b"],
        ("u", "g"),
        [0.5, 1],
    )
    assert km.read_gaussians(frame, like=stars).covariances.tolist() == [[0.25, 0], [4, 0]]
    table = km.read_table(frame, columns="u", label="z,g", keep="name")
    assert (table.shape, table.labels.shape, table.kept["name"].tolist()) == (
        (3, 1),
        (3, 2),
        ["a", "b", "c"],
    )
    assert km.gram(table).shape == (3, 3)


@pytest.mark.parametrize(
    ("name", "flags", "n_bags", "n_columns"),
    [
        ("flights.csv.zip", "--bag tailnum --missing drop --exclude dest", 4037, 33),
        ("chem97.csv.gz", "--bag school --exclude student", 2410, 6),
        (
            "quasars.tab.gz",
            "--columns ?_mag --errors u_mag=sig_u_mag,g_mag=sig_g_mag --label z",
            77429,
            5,
        ),
        ("usps/zip.test.gz", "--label c1", 2007, 256),
    ],
)
def test_real_files(cli, name, flags, n_bags, n_columns):
    output = cli(f"ingest {real_data(name)} {flags} -o bags --json").json
    assert (output["n_bags"], output["n_columns"], output["warnings"]) == (n_bags, n_columns, [])


def test_a_real_folder_of_fcs_files(cli):
    folder = real_data("aml")
    output = cli(f"evaluate {folder} --label-table {folder}/fcs_info.csv --label Label --json").json
    assert output["metrics"]["accuracy"] >= 0.9
    assert len(output["inputs"][0]["used"]) == 7
