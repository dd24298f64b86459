"""What people put above, among and below the rows, in text files and in worksheets alike."""

import csv
import datetime
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

import kmedist as km

VALUES = np.random.default_rng(0).normal(20, 3, size=(24, 3)).round(2)
IDS = [f"p{i // 6}" for i in range(24)]
ROWS = "".join(f"{bag},{x},{y},{z}\n" for bag, (x, y, z) in zip(IDS, VALUES, strict=True))
TABLE = "id,x,y,z\n" + ROWS


def as_value(field):
    try:
        return float(field)
    except ValueError:
        return field or None


def save_workbook(path, text, merged=()):
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(text)):
        book.active.append([as_value(field) for field in row])
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


@pytest.fixture(params=["csv", "xlsx"])
def save(request, tmp_path):
    def save(text):
        path = tmp_path / f"data.{request.param}"
        if request.param == "xlsx":
            return save_workbook(path, text)
        path.write_text(text)
        return path

    return save


def assert_is_the_table(bags, columns=("x", "y", "z")):
    assert (bags.ids.tolist(), bags.columns) == (["p0", "p1", "p2", "p3"], columns)
    np.testing.assert_array_equal(bags.samples, VALUES)


HEADERS = {
    "TrackMate": "id,x,y,z\nTrack ID,X,Mean y,Area\nTrack,X,Mean,Area\n,(micron),(counts),(um^2)\n",
    "units": "id,x,y,z\n,km/h,1/min,degC\n",
    "unknown units": "id,x,y,z\ntext,knots,furlongs,gal\n",
    "one unknown unit": "id,x,y,z\n,knots,knots,knots\n",
    "the unit 1": "id,x,y,z\n-,s,1,m/s^2\n",
    "descriptions": "id,x,y,z\nWho it was,How far,How fast,How long\n",
    "a logger": "TOA5,station,CR1000,1234,Std.32,CPU:a.CR1,567,Table1\n"
    "id,x,y,z\nTS,Volts,Deg C,RN\n,Avg,Smp,Smp\n",
    "settings, a blank line and units": "Logger,7\nRate,10\n\nid,x,y,z\n\n,V,V,V\n",
    "names in two rows": "id,Measured,,\n,x,y,z\n",
    "groups": "Sample,Size,Size,Colour\nid,x,y,z\n",
}


@pytest.mark.parametrize("form", HEADERS)
def test_a_header_of_several_rows(save, form):
    path = save(HEADERS[form] + ROWS)
    assert_is_the_table(km.read_bags(path, bag="id"))
    table = km.read_table(path)
    assert table.columns[-3:] == ("x", "y", "z")
    assert len(table.values) == len(VALUES)


def test_a_header_that_is_longer_than_the_data(save):
    bags = km.read_bags(save(HEADERS["TrackMate"] + "p0,1.5,2,3\n"), bag="id")
    assert (bags.columns, bags.samples.tolist()) == (("x", "y", "z"), [[1.5, 2, 3]])


def test_any_row_of_a_header_can_name_the_columns(save):
    path = save(HEADERS["TrackMate"] + ROWS)
    assert_is_the_table(km.read_bags(path, bag="Track ID"), ("X", "Mean y", "Area"))
    assert_is_the_table(km.read_bags(path, bag="Track", header=3), ("X", "Mean", "Area"))


@pytest.mark.parametrize(("units", "header"), [("km/h,1/min", None), ("knots,gal", 1)])
def test_units_below_numbers_alone(save, units, header):
    rows = "".join(f"{x},{y}\n" for x, y, _ in VALUES)
    table = km.read_table(save(f"speed,engine\n{units}\n{rows}"), header=header)
    assert (table.columns, table.values.tolist()) == (("speed", "engine"), VALUES[:, :2].tolist())


def test_a_header_that_comes_again_is_skipped_whole(save):
    header = HEADERS["TrackMate"]
    text = header + ROWS.replace("p2,", header + "p2,", 1)
    assert_is_the_table(km.read_bags(save(text), bag="id"))


@pytest.mark.parametrize("write", ["to_csv", "to_excel"])
@pytest.mark.parametrize("levels", [None, ["part", "axis"]])
def test_grouped_columns_are_named_by_group_and_name(tmp_path, write, levels):
    names = pd.MultiIndex.from_product([["nose", "tail"], ["x", "y"]], names=levels)
    values = np.c_[VALUES, -VALUES[:, 0]]
    path = tmp_path / ("a.csv" if write == "to_csv" else "a.xlsx")
    getattr(pd.DataFrame(values, pd.Index(IDS, name="id"), names), write)(path)
    bags = km.read_bags(path, bag="id")
    assert bags.columns == ("nose x", "nose y", "tail x", "tail y")
    np.testing.assert_array_equal(bags.samples, values)


@pytest.mark.parametrize("row", ["p0,lost,broken,off", "q,ERR,ERR,ERR", "q,n.d.,<LOD,x", "q,a,1,2"])
def test_a_first_row_of_stray_words_is_no_header(save, row):
    for options in ({"bag": "id"}, {}):
        with pytest.raises(km.KmedistError, match="line 2"):
            km.read_bags(save(f"id,x,y,z\n{row}\n{ROWS}"), **options)


def test_merged_cells_hold_for_their_whole_range(tmp_path):
    text = "Results of the trial\nid,Measured\n,x,y,z\n" + ROWS + "\nMeasured by our own staff\n"
    merged = ["A1:D1", "A2:A3", "B2:D2", "A29:D29", *(f"A{i}:A{i + 5}" for i in range(4, 28, 6))]
    with pytest.warns(km.KmedistWarning, match="our own staff.*footer"):
        bags = km.read_bags(save_workbook(tmp_path / "a.xlsx", text, merged), bag="id")
    assert_is_the_table(bags)


def test_merged_cells_in_a_label_table_and_a_second_worksheet(tmp_path):
    people = pd.DataFrame({"arm": list("aabb"), "id": IDS[::6], "age": [30, 41, 52, 33]})
    people.set_index(["arm", "id"]).to_excel(tmp_path / "people.xlsx")
    rows = pd.DataFrame(
        VALUES, pd.MultiIndex.from_arrays([IDS, range(24)]), list("xyz")
    ).rename_axis(["id", None])
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"about": ["a note"]}).to_excel(book, sheet_name="Notes")
        rows.to_excel(book, sheet_name="Cells")
    labels = {"label_table": tmp_path / "people.xlsx", "label": "arm"}
    bags = km.read_bags(tmp_path / "a.xlsx", bag="id", **labels)
    assert_is_the_table(bags)
    assert bags.labels.tolist() == list("aabb")


def test_each_worksheet_can_be_a_bag(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        for i in range(4):
            frame = pd.DataFrame(VALUES[6 * i : 6 * i + 6], columns=list("xyz"))
            frame.to_excel(book, sheet_name=f"p{i}", index=False)
    with pytest.raises(km.KmedistError, match=r"worksheets 'p0', .*--entry.*'\*'"):
        km.read_bags(tmp_path / "a.xlsx")
    assert_is_the_table(km.read_bags(tmp_path / "a.xlsx", entry="*"))


def test_a_worksheets_values_lose_nothing(tmp_path):
    days = [datetime.datetime(2024, 3, 1), datetime.datetime(2024, 3, 1, 12)]
    x = [1 / 3, 1e-300]
    pd.DataFrame({"id": [7, 123456789012345], "x": x, "day": days}).to_excel(tmp_path / "a.xlsx")
    bags = km.read_bags(tmp_path / "a.xlsx", bag="id", columns="x", keep="day")
    assert bags.ids.tolist() == ["7", "123456789012345"]
    assert bags.samples[:, 0].tolist() == x
    assert list(bags.kept["day"]) == ["2024-03-01 00:00:00", "2024-03-01 12:00:00"]


@pytest.mark.parametrize(
    "row", ["#p1,1,2,3", "#p77,1,2,3", '#"p1",1,2,3', "#q7,1,2,3", "#new probe, cleaned, dried, ok"]
)
def test_rows_that_were_commented_out_are_skipped(save, row):
    with pytest.warns(km.KmedistWarning, match="on line 14, were skipped as commented out"):
        assert_is_the_table(km.read_bags(save(TABLE.replace("p2,", f"{row}\np2,", 1)), bag="id"))


def test_a_commented_row_of_numbers_is_skipped_in_any_part(read, small_parts):
    rows = [f"{i * 7 % 11 / 4},{i * 5 % 13}" for i in range(9000)]
    text = "\n".join(["x,y", *rows[:8000], "#-1e3,5", *rows[8000:]])
    assert len(read(text, bag=None).samples) == 9000


def test_a_hash_that_is_part_of_a_value_stays(save):
    bags = km.read_bags(save(TABLE.replace("p", "#")), bag="id")
    assert bags.ids.tolist() == ["#0", "#1", "#2", "#3"]
    assert km.read_bags(save(TABLE.replace("p2", "#blue")), bag="id").ids[2] == "#blue"


def line(label, numbers):
    return ",".join([label, *map(str, numbers)]) + "\n"


SUMS = VALUES.sum(axis=0).round(2)
MEANS = VALUES.mean(axis=0).round(1)
FOOTERS = {
    "sums": line("Total", SUMS),
    "rounded sums": line("TOTAL:", SUMS.round()),
    "a sum among means": line("Grand total", [SUMS[0], *MEANS[1:]]),
    "one sum": line("Sum", ["", SUMS[1], ""]),
    "means and more": line("Mean", MEANS) + line("SD", [3, 3, 3]) + line("Max", [30, 30, 30]),
    "a total and a remark": line("Total", SUMS) + "\nExported today\n",
    "sums under any name": line("Gesamtergebnis", SUMS) + "\nExported today\n",
    "sums with no name": line("", SUMS),
    "a padded remark": ",,,\nConfidential,,,\n",
}


@pytest.mark.parametrize("form", FOOTERS)
def test_true_totals_and_remarks_are_a_footer(save, form):
    with pytest.warns(km.KmedistWarning, match="footer"):
        assert_is_the_table(km.read_bags(save(TABLE + FOOTERS[form]), bag="id"))


@pytest.mark.parametrize("label", ["Total", "Mean", "Max", "Total Energies"])
@pytest.mark.parametrize("numbers", [[21.5, 15.25, 26], [-3, 90, 0]])
def test_a_last_row_that_only_looks_like_a_total_is_data(save, label, numbers):
    bags = km.read_bags(save(TABLE + line(label, numbers)), bag="id")
    assert (bags.ids[-1], bags[-1].tolist()) == (label, [numbers])


@pytest.mark.parametrize("subtotal", ["", line("All p", 2 * SUMS) + line("Rest", SUMS)])
def test_a_total_that_is_neither_is_refused(save, subtotal):
    with pytest.raises(km.KmedistError, match="named 'Total'.*not the totals"):
        km.read_bags(save(TABLE + subtotal + line("Total", 2 * SUMS)), bag="id")


@pytest.mark.parametrize(("label", "numbers"), [("Big", 2 * SUMS), ("p4", SUMS)])
def test_a_large_last_row_is_data_if_it_is_no_sum_or_is_one_of_the_series(save, label, numbers):
    assert km.read_bags(save(TABLE + line(label, numbers)), bag="id").ids[-1] == label


@pytest.mark.parametrize("row", ["name,um,um,um", "string,float,float,float", ",1,Celsius,1"])
def test_a_row_of_one_unit_or_type_is_skipped(save, row):
    assert_is_the_table(km.read_bags(save(f"id,x,y,z\n{row}\n{ROWS}"), bag="id"))


def test_names_that_were_commented_out_are_told_from_colours_and_tags(read):
    def table(*names):
        return "id,x\n" + "".join(f"{name},{i * 7 % 5}\n" for i, name in enumerate(names))

    people = ["ann", "bob"] * 4
    with pytest.warns(km.KmedistWarning, match="'#eve'"):
        assert read(table(*people, "#eve")).ids.tolist() == ["ann", "bob"]
    assert read(table(*people, "#ffffff")).ids[-1] == "#ffffff"
    assert read(table(*people, *["#news"] * 4)).ids[-1] == "#news"


def test_a_total_is_checked_against_all_parts(read, small_parts):
    x = np.arange(9000) * 7 % 11 / 4
    text = "id;x\n" + "".join(f"b{i % 7};{value}\n" for i, value in enumerate(x))
    with pytest.warns(km.KmedistWarning, match="footer"):
        assert len(read(f"{text}Summe;{x.sum()}\n".replace(".", ",")).samples) == 9000
