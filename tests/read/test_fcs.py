"""FCS files as the standard allows them, and as instruments write them."""

import gzip

import flowio
import numpy as np
import pytest

import kmedist as km
from kmedist.read.listing import list_files
from kmedist.read.raw_table import FormatOptions
from kmedist.read.sniff import open_file

EVENTS = np.random.default_rng(0).integers(1, 900, size=(20, 3))
CHANNELS = ("FSC", "FL1", "FL2")
SPILL = np.array([[1, 0.2], [0.05, 1]])
SPILLED = np.c_[EVENTS[:, 0], EVENTS[:, 1:] @ SPILL]


def data_set(words=(), body=None, header=None, end_error=0, has_next=False, events=EVENTS):
    """``words`` replace keywords, and None removes one. ``header`` changes the header's offsets."""
    body = events.astype("<f4").tobytes() if body is None else body
    keywords = {"$BYTEORD": "1,2,3,4", "$DATATYPE": "F", "$MODE": "L", "$PAR": 3}
    for j, name in enumerate(CHANNELS, 1):
        keywords |= {f"$P{j}S": None, f"$P{j}N": name, f"$P{j}B": 32, f"$P{j}R": 1024}
    start = 1000
    end = start + len(body) - 1 + end_error
    keywords |= {"$TOT": len(events), "$BEGINDATA": start, "$ENDDATA": end}
    keywords |= {"$NEXTDATA": (start + len(body)) * has_next} | dict(words)
    text = "/" + "".join(f"{key}/{value}/" for key, value in keywords.items() if value is not None)
    offsets = (58, 57 + len(text.encode()), *(header or (start, end)), 0, 0)
    head = "FCS3.1    " + "".join(f"{offset:>8}" for offset in offsets) + text
    return head.encode().ljust(start) + body


def spilled(matrix=SPILL, words=(), has_next=False):
    """A data set whose true values are EVENTS."""
    spillover = {"$SPILLOVER": "2,FL1,FL2," + ",".join(map(str, matrix.flat))}
    events = np.c_[EVENTS[:, 0], EVENTS[:, 1:] @ matrix]
    return data_set(spillover | dict(words), has_next=has_next, events=events)


def packed(widths, order="little", flags=0):
    cells = (
        (int(v) | flags).to_bytes(w // 8, order)
        for row in EVENTS
        for v, w in zip(row, widths, strict=True)
    )
    words = {"$DATATYPE": "I"} | {f"$P{j}B": width for j, width in enumerate(widths, 1)}
    return {
        "words": words | ({"$BYTEORD": "4,3,2,1"} if order == "big" else {}),
        "body": b"".join(cells),
    }


def records(*types):
    return np.rec.fromarrays(EVENTS.T, formats=list(types)).tobytes()


@pytest.fixture
def read_fcs(tmp_path):
    def read_fcs(*contents, **options):
        for i, content in enumerate(contents):
            (tmp_path / f"{i}.fcs").write_bytes(content)
        return km.read_bags(tmp_path if len(contents) > 1 else tmp_path / "0.fcs", **options)

    return read_fcs


SAME_EVENTS = {
    "plain": {},
    "24 bits": packed([24] * 3),
    "mixed widths, big-endian": packed([16, 24, 64], "big"),
    "flags above the range": packed([16] * 3, flags=0x8000),
    "doubles": {"words": {"$DATATYPE": "D", "$BYTEORD": "4,3,2,1"}, "body": records(*[">f8"] * 3)},
    "types of their own": {
        "words": {"$P2DATATYPE": "I", "$P3DATATYPE": "D"},
        "body": records("<f4", "<u4", "<f8"),
    },
    "digits": {
        "words": {"$DATATYPE": "A", "$P1B": 3, "$P2B": 3, "$P3B": 3},
        "body": "".join(f"{value:03}" for value in EVENTS.flat).encode(),
    },
    "a logarithm on floats": {"words": {"$P3E": "4,1"}},
    "empty keywords": {"words": {"$P1S": "", "$P2S": "", "NOTE": ""}},
    "an escaped delimiter": {"words": {"$P1S": None, "$FIL": "a//b//"}},
    "keywords that are not needed": {
        "words": {"$P1R": None, "$BEGINANALYSIS": "n.a.", "$TIMESTEP": "x", "$MODE": None}
    },
    "no count": {"words": {"$TOT": None}},
    "blank offsets in the header": {"header": ("", "")},
    "offsets in the header alone": {"words": {"$BEGINDATA": None, "$ENDDATA": None}},
    "wrong offsets in the header": {"header": (900, 1200)},
    "wrong offsets in the keywords": {"words": {"$BEGINDATA": 990}},
    "an end one byte late": {"end_error": 1},
    "an end one byte early": {"end_error": -1},
}


@pytest.mark.parametrize("name", SAME_EVENTS)
def test_every_form_gives_the_same_events(name, read_fcs):
    bags = read_fcs(data_set(**SAME_EVENTS[name]))
    assert bags.columns == CHANNELS
    np.testing.assert_array_equal(bags.samples, EVENTS)


def test_amplifiers_are_undone_as_flowio_undoes_them(read_fcs, tmp_path):
    form = packed([16] * 3)
    form["words"] |= {"$P1G": 2.5, "$P2E": "4,0", "$P3E": "3.5,0.1"}
    bags = read_fcs(data_set(**form))
    np.testing.assert_allclose(bags.samples, flowio.FlowData(tmp_path / "0.fcs").as_array())


def test_a_large_or_compressed_file_is_read_in_parts(read_fcs, small_parts):
    events = np.arange(3000).reshape(-1, 3)
    for content in (data_set(events=events), gzip.compress(data_set(events=events))):
        np.testing.assert_array_equal(read_fcs(content).samples, events)


@pytest.mark.parametrize(
    "words",
    [
        {"$P3N": "Time", "$P3S": "Time (60.00 sec.)"},
        {"$P3N": "HDR-T"},
        {"$P3N": "HDR-CE"},
        {"$P3N": "TimeLSW"},
        {"$P3S": "TIME"},
        {"$P3TYPE": "Time"},
    ],
)
def test_a_clock_is_left_out(words, read_fcs):
    assert read_fcs(data_set(words)).columns == CHANNELS[:2]


@pytest.mark.parametrize(("declared", "n_read"), [(15, 15), (25, 20)])
def test_a_count_that_disagrees_gets_a_warning(declared, n_read, read_fcs):
    with pytest.warns(km.KmedistWarning, match=f"declares {declared} events"):
        bags = read_fcs(data_set({"$TOT": declared}))
    np.testing.assert_array_equal(bags.samples, EVENTS[:n_read])


REFUSED = {
    "cut off": data_set()[:-30],
    "two places": data_set(header=(990, 1229)),
    r"\$BYTEORD = '3,4,1,2'": data_set({"$BYTEORD": "3,4,1,2"}),
    r"\$P1B = '10'": data_set({"$DATATYPE": "I", "$P1B": 10}),
    r"\$MODE = 'U'": data_set({"$MODE": "U"}),
    r"lacks the keyword \$DATATYPE": data_set({"$DATATYPE": None}),
    "limit of 100,000 columns": data_set({"$PAR": 10**9}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_rightly_is_refused(message, read_fcs):
    with pytest.raises(km.KmedistError, match=message):
        read_fcs(REFUSED[message])


def test_a_gain_does_not_apply_to_a_logarithmic_channel(read_fcs, tmp_path):
    form = packed([16] * 3)
    form["words"] |= {"$P1G": 20, "$P2G": 20, "$P2E": "4,1"}
    bags = read_fcs(data_set(**form))
    expected = np.c_[EVENTS[:, 0] / 20, 10 ** (4 * EVENTS[:, 1] / 1024), EVENTS[:, 2]]
    np.testing.assert_allclose(bags.samples, expected)
    np.testing.assert_allclose(read_fcs(data_set(**form), like=bags).samples, expected)
    np.testing.assert_allclose(values_by_recipe(tmp_path / "0.fcs"), expected / [1, 20, 1])


def values_by_recipe(path, **recipe):
    """Read a file as a stored recipe with no more than these entries does."""
    [file], _ = list_files(path)
    [table] = open_file(file, FormatOptions(earlier={"layout": "files", **recipe}))
    return np.array(table.parts[0].read_batch(range(3)).columns).T


def test_a_recipe_that_records_nothing_reads_the_first_data_set_uncompensated(tmp_path):
    (tmp_path / "a.fcs").write_bytes(spilled(has_next=True) + data_set())
    np.testing.assert_allclose(values_by_recipe(tmp_path / "a.fcs"), SPILLED, rtol=1e-6)
    compensated = values_by_recipe(tmp_path / "a.fcs", compensate=True)
    np.testing.assert_allclose(compensated, EVENTS, rtol=1e-4)


def test_no_data_set_is_dropped_but_an_lmd_files_copy(read_fcs, tmp_path):
    content = data_set(has_next=True) + data_set(events=EVENTS[:7] + 1)
    bags = read_fcs(content)
    assert (bags.ids.tolist(), bags.sizes.tolist()) == (["1", "2"], [20, 7])
    (tmp_path / "a.lmd").write_bytes(content)
    assert km.read_bags(tmp_path / "a.lmd").sizes.tolist() == [20, 7]
    (tmp_path / "a.lmd").write_bytes(data_set(has_next=True) + data_set())
    assert km.read_bags(tmp_path / "a.lmd").sizes.tolist() == [20]
    np.testing.assert_array_equal(read_fcs(content, entry=2).samples, EVENTS[:7] + 1)
    assert read_fcs(content, entry="*").sizes.tolist() == [20, 7]


def test_a_stain_that_only_some_files_name(read_fcs):
    files = (data_set({"$P3S": "CD3"}), data_set())
    assert read_fcs(*files).columns == CHANNELS
    assert read_fcs(*files, columns="FSC,CD3").columns == ("FSC", "CD3")
    assert read_fcs(files[0]).columns == ("FSC", "FL1", "CD3")
    assert read_fcs(files[0], like=read_fcs(files[1])).columns == CHANNELS
    for other in ({"$P3S": "CD4"}, {"$P2S": "CD3"}):
        with pytest.raises(km.KmedistError, match="lacks the column"):
            read_fcs(files[0], data_set(other))
    moved = read_fcs(files[0], data_set({"$P2S": "CD3"}), columns="CD3")
    np.testing.assert_array_equal(moved.samples[:, 0], np.r_[EVENTS[:, 2], EVENTS[:, 1]])


@pytest.mark.parametrize("words", [{"$SPILLOVER": "2,FL1,FL2,"}, {"SPILL": "2,2,3,"}])
def test_compensation_gives_back_the_true_values(words, read_fcs):
    words = {key: names + ",".join(map(str, SPILL.flat)) for key, names in words.items()}
    content = data_set(words, events=np.c_[EVENTS[:, 0], EVENTS[:, 1:] @ SPILL])
    bags = read_fcs(content, compensate=True, columns="FL2", transform="arcsinh:5")
    np.testing.assert_allclose(bags.samples[:, 0], np.arcsinh(EVENTS[:, 2] / 5), rtol=1e-4)
    np.testing.assert_array_equal(read_fcs(content, like=bags).samples, bags.samples)
    plain = read_fcs(content, compensate=False, columns="FL2", transform="arcsinh:5")
    np.testing.assert_array_equal(read_fcs(content, like=plain).samples, plain.samples)
    with pytest.raises(km.KmedistError, match="compensate"):
        km.embed(plain, like=km.embed(bags))


def test_each_file_is_compensated_by_its_own_matrix(read_fcs):
    files = (spilled(), spilled(SPILL.T), spilled(np.eye(2)))
    np.testing.assert_allclose(read_fcs(*files).samples, np.tile(EVENTS, (3, 1)), rtol=1e-4)
    np.testing.assert_allclose(read_fcs(*files, compensate=False)[0], SPILLED, rtol=1e-6)


@pytest.mark.parametrize("names", ["FL1,FL2", "Comp-FL1,Comp-FL2"])
def test_an_export_that_is_compensated_is_not_compensated_again(read_fcs, names):
    words = {"$P2N": "Comp-FL1", "$P3N": "Comp-FL2", "SPILL": f"2,{names},1,0.2,0.05,1"}
    np.testing.assert_array_equal(read_fcs(data_set(words)).samples, EVENTS)


def test_a_modified_file_needs_to_be_told_whether_to_compensate(read_fcs):
    content = spilled(words={"$ORIGINALITY": "DataModified"})
    with pytest.raises(km.KmedistError, match="--compensate or --no-compensate"):
        read_fcs(content)
    bags = read_fcs(content, like=read_fcs(content, compensate=True))
    np.testing.assert_allclose(bags.samples, EVENTS, rtol=1e-4)


def test_a_file_without_the_matrix_that_the_others_have_gets_a_warning(read_fcs):
    with pytest.warns(km.KmedistWarning, match="0.fcs' has no spillover matrix"):
        read_fcs(data_set(), like=read_fcs(spilled()))
    with pytest.warns(km.KmedistWarning, match="1.fcs' has no spillover matrix"):
        bags = read_fcs(spilled(), data_set())
    np.testing.assert_allclose(bags[0], bags[1], rtol=1e-4)


def test_compensation_needs_a_matrix(read_fcs, read):
    with pytest.raises(km.KmedistError, match="no spillover matrix"):
        read_fcs(data_set(), compensate=True)
    with pytest.raises(km.KmedistError, match="cannot be inverted.*--no-compensate"):
        read_fcs(data_set({"SPILL": "2,FL1,FL2,1,1,1,1"}))
    with pytest.raises(km.KmedistError, match="does not apply"):
        read("id,x\na,1\n", compensate=True)


def test_a_clock_in_a_table_is_left_out(read):
    text = "id,Time,x\n" + "".join(f"b{i // 15},{i % 15 * 0.37},{i * 7 % 5}\n" for i in range(30))
    assert read(text).summary["left_out"] == {"Time": "it is a clock"}
    assert read(text, columns="Time,x").columns == ("Time", "x")
