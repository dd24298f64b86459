import bz2
import gzip
import lzma

import numpy as np
import pytest

import kmedist as km
from kmedist.read import limits

CLEAN = "id,x,y\nb1,1.5,-2\nb1,1234.25,0.5\nZoë,3,7\nZoë,4.125,8\n"
ROWS = CLEAN.partition("\n")[2]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "semicolons and decimal commas": EUROPEAN,
    "points between thousands": EUROPEAN.replace("1234", "1.234"),
    "declared separator": "sep=;\n" + EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "aligned": "  " + CLEAN.replace(",", "  \t ").replace("\n", " \n  "),
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accent": CLEAN.replace("ë", "e\u0308", 1),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "title": "Results of the trial\nExported, by me\n\n" + CLEAN,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "padded settings": "Run,3,\nOperator,N/A,\n,,\n" + CLEAN,
    "group names": ",Measured,Measured\n" + CLEAN,
    "units": "id,x,y\n,mm,[kg]\n" + ROWS,
    "comments": "# it's 5\" long, or so\n"
    + CLEAN.replace("Zoë,3", "# a, b, c\n#\nZoë,3")
    + "# end\n",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n   \n"),
    "header after #": "# made today\n# " + CLEAN,
    "header after # with spaces": "# " + CLEAN.replace(",", " "),
    "spaces and case": " ID , x,y \n" + ROWS.replace(",", " , "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "quoted after a space": CLEAN.replace(",7", ', "7"'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows only": "id,x,y\n" + ROWS.replace("\n", ",\n"),
    "unnamed index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "header repeated": CLEAN.replace("Zoë,3", "id,x,y\nZoë,3"),
    "other spellings": 'id,x,y\nb1,+15E-1,−2\nb1,"1,234.25",.5\nZoë,３,7.0\nZoë,412.5%,0.8D+01\n',
    "accounting": CLEAN.replace("-2", "(2)"),
    "trailing minus": CLEAN.replace("-2", "2-"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode()),
}
VALUES = [[1.5, -2], [1234.25, 0.5], [3, 7], [4.125, 8]]


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(read, form):
    bags = read(FORMS[form])
    assert (bags.ids.tolist(), bags.columns, bags.samples.tolist()) == (
        ["b1", "Zoë"],
        ("x", "y"),
        VALUES,
    )


@pytest.mark.parametrize(
    "header",
    ["x,y\n", "Run 3\nx,y\n", "# x, y\n", "All,All\nx,y\nmm,kg\n", "a\nExported,today\n\nx,y\n"],
)
def test_the_header_is_found_without_a_hint(read, header):
    bags = read(header + "".join(f"{x},{y}\n" for x, y in VALUES), bag=None)
    assert (bags.columns, bags.samples.tolist()) == (("x", "y"), VALUES)


@pytest.mark.parametrize("footer", ["Total,1242.875,13.5\n", "\nExported by someone\n"])
def test_a_footer_is_skipped_with_a_warning(read, footer):
    with pytest.warns(km.KmedistWarning, match="footer"):
        assert read(CLEAN + footer).samples.tolist() == VALUES


def test_no_header(read):
    bags = read("6 -1.0 0.5 \n5 0.25 1 \n", bag=None, label="c1")
    assert (bags.labels.tolist(), bags.samples.tolist()) == ([6, 5], [[-1, 0.5], [0.25, 1]])
    assert read(ROWS, names="id,x,y").samples.tolist() == VALUES
    assert read("0,1\n0.5,2\n3,1\n", bag=None).columns == ("0", "1")


def test_a_short_header(read):
    text = '"id" "x"\n"1" "a" 2.5\n"2" "a" 4\n'
    with pytest.raises(
        km.KmedistError, match="2 names, but its rows have 3 fields.*--row-names.*--names"
    ):
        read(text)
    assert read(text, row_names=True).samples.tolist() == [[2.5], [4]]
    assert read(text, names="row,id,x", exclude="row").samples.tolist() == [[2.5], [4]]


@pytest.mark.parametrize(
    ("text", "flag", "options", "first"),
    [
        ("id\tx\na\t1,234\na\t5\n", "--decimal", {"decimal": ","}, [1.234]),
        ("id;x\na;1.234\na;5\n", "--decimal", {"decimal": ","}, [1234]),
        (
            "400,410,420\n0.5,0.1,0.7\n0.3,0.2,0.6\n",
            "--header",
            {"bag": None, "header": 1},
            [0.5, 0.1, 0.7],
        ),
        ("p,q\nx,y\n1,2\n4,3\n", "--header", {"bag": None, "header": 2}, [1, 2]),
        ("id,x\n、あ,1\n".encode("shift_jis"), "--encoding", {"encoding": "shift_jis"}, [1]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, text, flag, options, first):
    with pytest.raises(km.KmedistError, match=flag):
        read(text, bag=options.get("bag", "id"))
    assert read(text, **options).samples[0].tolist() == first


def many_rows(count=3000):
    return [f"b{i % 7},{i / 4},{-i / 2}" for i in range(count)]


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b1,oops,1", "column 'x' holds 'oops'"),
        ("b1,1", "there are 2 fields"),
        ('b1,1,"2', "a quote is never closed"),
    ],
)
def test_a_late_fault_is_placed(read, small_parts, pack, line, message):
    rows = many_rows()
    rows[2500:2500] = ["", "# note", line]
    with pytest.raises(km.KmedistError, match=f"data.csv, line 2505: {message}"):
        read(pack("\r\n".join(["A title", "id,x,y", *rows])))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_parts_lose_no_row_even_with_line_breaks_in_quotes(read, small_parts, ending):
    rows = [f'{row},"one{ending}two, ""three"""' for row in many_rows(6000)]
    bags = read(ending.join(["id,x,y,note", *rows]), keep="note")
    np.testing.assert_array_equal(np.sort(bags.samples[:, 0]), np.arange(6000) / 4)
    assert set(bags.kept["note"]) == {f'one{ending}two, "three"'}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_no_part_begins_among_quoted_lines_that_look_like_rows(read, small_parts, pack):
    note = "seen\nb1,1,2,twice\nb2,3,4,thrice"
    rows = [f'{row},"{note}"' for row in many_rows()]
    bags = read(pack("\n".join(["id,x,y,note", *rows]).encode()), columns="x", keep="note")
    assert (len(bags.samples), set(bags.kept["note"])) == (3000, {note})


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ids", [["°C", "b"], ["Ä", "Ñ"], ["€", "±²"], ["„groß“", "CAFÉ’s"]])
def test_the_encoding_of_a_few_letters(read, encoding, ids):
    text = "id,x\n" + "".join(f"{name},{i}.5\n" for i, name in enumerate(ids))
    assert read(text.encode(encoding), columns="x").ids.tolist() == ids


def test_letters_that_come_late(read):
    text = "\n".join(["id,x,y", *many_rows(6000), "Zoë,1,2\n"])
    for encoding in ("utf-8", "cp1252"):
        assert read(text.encode(encoding)).ids[-1] == "Zoë"
    with pytest.raises(km.KmedistError, match="not text in utf-8 after .*Zo'.*--encoding"):
        read(text.replace("b1", "Zoë").encode() + b"Zo\xeb,1,2\n")


def test_limits(read, monkeypatch):
    monkeypatch.setattr(limits, "FREE_SWELLING_BYTES", 2**15)
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 2**18)
    for text, message in (
        (bz2.compress(b"id,x\n" + b"a,1\n" * 2**15), "500 times"),
        (b"id,x\n" + b"1" * 2**20, "line longer"),
        (b"id" + b",x" * 100_001 + b"\n", "100,000 columns"),
    ):
        with pytest.raises(km.KmedistError, match=message):
            read(text)
