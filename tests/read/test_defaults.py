"""A raw export reads with no flags: gaps are marked, text is used, and neither opens a leak."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.data.space import conform
from kmedist.read import parse, scan

RNG = np.random.default_rng(0)
SIZES = RNG.integers(30, 70, 40)
BAG = np.repeat(np.arange(40), SIZES)
N = len(BAG)
PLACE = np.concatenate([np.arange(size) for size in SIZES])
ROWS = pd.DataFrame({"id": [f"b{i}" for i in BAG], "u": RNG.normal(size=N)})


def words(prefix, numbers):
    return np.array([f"{prefix}{number}" for number in numbers], object)


def outputs_of(name, data):
    return [column for column in data.columns if column.startswith(f"{name}=")]


def test_gaps_are_marked_and_no_row_is_lost(read):
    bags = read("id,x,y,k\na,1,NA,p\na,2,4,q\nb,,6,\nb,6,8,p\n")
    assert bags.columns == ("x", "x is missing", "y", "y is missing", "k=p", "k=q")
    assert bags.samples[[0, 2]].tolist() == [[1, 0, 6, 1, 1, 0], [3, 1, 6, 0, 0, 0]]
    for like in (None, bags):
        with pytest.raises(km.KmedistError, match="line 3: column 'id' is blank"):
            read("id,x,y,k\na,1,2,p\n,2,4,q\n", like=like)


def test_new_gaps_get_the_earlier_mean_and_a_warning():
    rows = ROWS.assign(k=words("k", PLACE % 3))
    earlier = km.read_bags(rows, bag="id")
    for name in ("u", "k"):
        with pytest.warns(km.KmedistWarning, match=f"'{name}' has gaps"):
            new = km.read_bags(rows.assign(**{name: rows[name].mask(BAG == 0)}), like=earlier)
        assert new.columns == earlier.columns
    with pytest.warns(km.KmedistWarning, match="'u' has gaps"):
        converted = conform(km.read_bags(rows.assign(u=rows.u.mask(BAG == 0)), bag="id"), earlier)
    np.testing.assert_allclose(converted[0][:, 0], rows.u.mean())


def test_marks_of_gaps_do_not_give_the_label_away():
    ill = BAG % 3 == 0
    rows = ROWS.assign(
        y=ill,
        dose=np.where(ill, RNG.normal(size=N), np.nan),
        ward=np.where(ill, None, np.array(["east", "west"])[PLACE % 2]),
        died=np.where(ill & (PLACE == 9), 1, np.nan),
        often_lacking=ROWS.u.mask(RNG.random(N) < 0.2 + 0.6 * ill),
        never_measured=ROWS.u.mask(BAG % 4 == 0),
    )
    bags = km.read_bags(rows, bag="id", label="y")
    assert (set(bags.summary["left_out"]), list(bags.meta)) == ({"dose", "ward", "died"}, ["died"])
    table = km.read_table(rows.drop(columns="id"), label="y")
    assert set(table.summary["left_out"]) == {"dose", "ward"}
    assert "dose is missing" in km.read_bags(rows, bag="id", label="y", missing="indicate").columns


def test_gaps_are_refused_for_a_model_that_has_no_means():
    earlier = km.Bags(ROWS[["u"]], [0, N])
    with pytest.raises(km.KmedistError, match="'u' has a missing value"):
        km.read_bags(ROWS.assign(u=ROWS.u.mask(BAG == 0)), bag="id", like=earlier)


@pytest.mark.parametrize("missing", [None, "drop"])
def test_rows_are_parsed_once_whatever_the_first_rows_suggest(read, monkeypatch, missing):
    calls = []
    monkeypatch.setattr(
        scan, "parse_parts", lambda *a, **k: calls.append(1) or parse.parse_parts(*a, **k)
    )
    late = np.where(np.arange(N) > 700, ROWS.u, np.nan)
    rows = ROWS.assign(late=late, empty=None, counter=np.arange(N), fact=np.where(PLACE, None, BAG))
    bags = read(rows.to_csv(index=False), missing=missing, transform="arcsinh:2")
    assert (bags.columns[:2], len(calls)) == (("u", "late"), 1)
    assert bags.sizes.sum() == (N - 701 if missing else N)
    assert bags.samples[-1, 1] == pytest.approx(np.arcsinh(late[-1] / 2))
    assert bags.meta["fact"].tolist() == [int(name[1:]) for name in bags.ids]


def test_a_late_stray_word_is_named_and_a_kept_one_makes_text(read, small_parts):
    late = np.where(np.arange(N) > 700, ROWS.u, None)
    late[900] = "oops"
    with pytest.raises(km.KmedistError, match="line 902: column 'v' holds 'oops'"):
        read(ROWS.assign(v=late).to_csv(index=False))
    numbers = [*range(N - 1), "x"]
    assert read(ROWS.assign(k=numbers).to_csv(index=False), keep="k").kept["k"][-1] == "x"


def test_rare_values_are_pooled_and_new_data_follows(small_parts):
    rows = ROWS.assign(item=words("item ", RNG.zipf(1.3, N) % 400))
    bags = km.read_bags(rows, bag="id")
    encoded = pd.DataFrame(bags.samples, columns=bags.columns)[outputs_of("item", bags)]
    assert (encoded.shape[1], encoded.columns[-1]) == (51, "item=(other)")
    assert (encoded.sum(axis=1) == 1).all()
    assert encoded["item=item 1"].tolist() == (rows["item"] == "item 1").tolist()
    few = rows[BAG == 3]
    np.testing.assert_array_equal(km.read_bags(few, like=bags).samples, bags[3])


def test_many_text_columns_share_a_width():
    rows = ROWS.assign(**{f"t{j}": words("w", RNG.integers(60, size=N)) for j in range(10)})
    assert km.read_bags(rows, bag="id").n_columns == 1 + 10 * 26


SHARED = RNG.integers(30, size=N)
NOT_CATEGORIES = {
    "order": words("A", RNG.permutation(N)),
    "pairs": words("A", RNG.permutation(N) // 2),
    "comment": words("the parcel came late and the box was torn open, said caller ", SHARED),
    "cell": words("cell_", PLACE),
    "image": words("image ", RNG.permutation(120)[3 * BAG + PLACE % 3]),
    "session": np.where(PLACE % 5, words("s", RNG.permutation(120)[3 * BAG + PLACE % 3]), "none?"),
    "site's codes": words("c", 30 * (BAG % 4) + SHARED),
    "class's codes": np.where(BAG < 4, words("ill", SHARED), words("well", SHARED)),
    "month": np.array([f"{2000 + i}-03" for i in SHARED]),
    "patient": words("p", SHARED),
}


@pytest.mark.parametrize("name", NOT_CATEGORIES)
def test_ids_and_free_text_are_left_out_unless_named(name):
    rows = ROWS.assign(**{name: NOT_CATEGORIES[name]}, shop_id=words("s", SHARED))
    bags = km.read_bags(rows, bag="id")
    assert (list(bags.summary["left_out"]), len(outputs_of("shop_id", bags))) == ([name], 30)
    assert outputs_of(name, km.read_bags(rows, bag="id", categorical=name))


@pytest.mark.parametrize("where", ["data", "table", "rows"])
def test_text_that_gives_the_label_away_is_left_out(where):
    labels = np.arange(40) % 2
    # A few shared words join the classes, so only the labels can show the leak.
    leak = np.where(RNG.random(N) < 0.97, 2 * SHARED + labels[BAG], 100 + SHARED % 3)
    hint = np.where(RNG.random(N) < 0.5, 2 * SHARED + labels[BAG], RNG.integers(60, size=N))
    rows = ROWS.assign(leak=words("w", leak), hint=words("w", hint))
    table = pd.DataFrame({"id": words("b", range(40)), "y": labels})
    if where == "table":
        data = km.read_bags(rows, bag="id", label="y", label_table=table)
    elif where == "data":
        data = km.read_bags(rows.merge(table), bag="id", label="y")
    else:
        data = km.read_table(rows.merge(table).drop(columns="id"), label="y")
    assert list(data.summary["left_out"]) == ["leak"]


def test_a_model_without_a_many_valued_column_takes_data_that_has_it():
    rows = ROWS.assign(shop=words("s", SHARED))
    earlier = km.read_bags(rows, bag="id", exclude="shop")
    assert conform(km.read_bags(rows, bag="id"), earlier).columns == ("u",)


def test_samples_that_were_pooled_apart_are_compared_without_that_column():
    sides = [ROWS.assign(item=words("i", RNG.integers(300, size=N))) for _ in range(2)]
    first, second = (km.read_bags(side, bag="id") for side in sides)
    assert "item=(other)" in first.columns
    np.testing.assert_allclose(np.diag(km.mmd(first, second)), 0, atol=1e-3)


@pytest.mark.parametrize("kind", [str, "category", "string[pyarrow]"])
def test_codes_that_a_format_calls_text_stay_text(kind, tmp_path):
    codes = {
        "postcode": ["01234", "90210"],
        "merchant": ["5411", "5812"],
        "stock": ["21864", "22633", "90178A"],
        "diagnosis": ["250.01", "401.9"],
    }
    rows = ROWS.assign(**{name: RNG.choice(values, N) for name, values in codes.items()})
    rows.astype(dict.fromkeys(codes, kind)).to_parquet(tmp_path / "a.parquet")
    bags = km.read_bags(tmp_path / "a.parquet", bag="id")
    assert bags.summary["encoded"] == codes


def test_numbers_that_a_frame_holds_as_text_or_objects_stay_numbers():
    mixed = pd.Series([*(PLACE[:-1] % 3).tolist(), "?"], dtype=object)
    bags = km.read_bags(ROWS.assign(u=ROWS.u.astype(str), k=mixed), bag="id")
    assert bags.columns == ("u", "k", "k is missing")
    np.testing.assert_allclose(bags.samples[:, 0], ROWS.u)


def test_codes_with_letters_are_text_in_a_file_without_types(read):
    stock = [f"{9000 + i}A" if i % 5 == 4 else str(9000 + i) for i in SHARED]
    assert len(outputs_of("stock", read(ROWS.assign(stock=stock).to_csv(index=False)))) == 30
    late = ROWS.assign(stock=np.where(np.arange(N) < 600, "9000", stock))
    late.loc[20, "stock"] = "9004A"
    assert len(outputs_of("stock", read(late.to_csv(index=False)))) == 30


def test_a_duration_is_a_measurement_on_request():
    rows = ROWS.assign(age=pd.to_timedelta(SHARED, "h"))
    assert km.read_bags(rows, bag="id").summary["take_in_with"] == {"age": "--columns"}
    np.testing.assert_array_equal(
        km.read_bags(rows, bag="id", columns="age").samples[:, 0], 3600 * SHARED
    )


def test_categories_that_differ_in_case_or_spacing_are_one():
    spellings = np.array(["New York", "New York", "new  york", "NEWYORK", "Oslo", "Oslo", "OSLO"])
    rows = ROWS.assign(city=spellings[PLACE % 7], gene=np.array(["AA", "Aa", "aa"])[PLACE % 3])
    bags = km.read_bags(rows, bag="id")
    assert bags.summary["encoded"] == {"city": ["New York", "Oslo"], "gene": ["AA", "Aa", "aa"]}
    shouted = rows.assign(city=rows.city.str.upper())
    np.testing.assert_array_equal(km.read_bags(shouted, like=bags).samples, bags.samples)
    converted = conform(km.read_bags(shouted, bag="id"), bags)
    np.testing.assert_array_equal(converted.samples, bags.samples)


def test_labels_in_the_data_are_respelled_and_checked(read):
    assert read("id,x,y\na,1,ill\na,2,Ill\nb,3,ill\nc,5,well\n", label="y").labels.tolist() == [
        "ill",
        "ill",
        "well",
    ]
    rows = pd.DataFrame({"u": ROWS.u, "y": np.array(["ill", "ill", "ILL", "well"])[PLACE % 4]})
    assert set(km.read_table(rows, label="y").labels) == {"ill", "well"}
    for position in (3, N - 1):
        stray = np.where(np.arange(N) == position, "n.d.", RNG.normal(size=N).astype(str))
        with pytest.raises(km.KmedistError, match=r"'n\.d\.'"):
            km.read_table(rows.assign(y=stray), label="y")


CHANGES = {
    "infinite": (ROWS.u, ROWS.u.mask(PLACE % 4 == 0, -np.inf)),
    "all infinite": (ROWS.u, np.inf),
    "numbers, empty": (ROWS.u, None),
    "many words, empty": (words("w", SHARED), None),
    "text, empty": (words("w", PLACE % 3), None),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_column_that_is_empty_or_infinite_on_one_side_is_drift(change, order, tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, values in zip(paths, CHANGES[change], strict=True):
        rows = pd.DataFrame({"x": SHARED, "price": values, "unused": None})
        rows[:200].to_csv(path, index=False)
    result = km.compare(*paths[::order], n_permutations=49)
    assert result.pvalue < 0.05
    assert "price" in str(result)


@pytest.mark.parametrize("values", [words("A", range(200)), "2024-01-05"], ids=["ids", "dates"])
def test_an_empty_column_that_proves_to_be_no_measurement_is_not_compared(values):
    before = pd.DataFrame({"x": SHARED[:200], "k": None})
    assert km.compare(before, before.assign(k=values), n_permutations=19).pvalue > 0.5
