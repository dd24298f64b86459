"""Damaged input gives a result or a KmedistError, and nothing else.

Set KMEDIST_FUZZ_RUNS for a longer run.
"""

import csv
import io
import json
import os
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import kmedist as km
from tests.read.test_text import FORMS
from tests.reference import spread_bags

RUNS = int(os.environ.get("KMEDIST_FUZZ_RUNS", 600))
TOKENS = [
    *(bytes([byte]) for byte in b",;\t |\"'#\r\n\0\xff\xe2-.e0%("),
    b"NA",
    b"id",
    b"1e999",
    b"sep=",
    b"\xff\xfe",
    b"1,234",
]
OPTIONS = [
    {},
    {"header": 0},
    {"header": 2},
    {"row_names": True},
    {"names": "id,x,y"},
    {"missing": "drop"},
    {"keep": "y"},
    {"missing": "impute"},
    {"label": "y"},
    {"weight": "y"},
    {"delimiter": "whitespace"},
    {"decimal": ","},
]

pytestmark = pytest.mark.filterwarnings("ignore::kmedist.KmedistWarning")


def mutated(content, rng):
    content = bytearray(content if isinstance(content, bytes) else content.encode())
    for _ in range(rng.randint(1, 6)):
        at, other = (rng.randint(0, len(content)) for _ in range(2))
        choices = (rng.choice(TOKENS), b"", content[other : other + rng.randint(1, 20)])
        content[at : at + rng.choice((0, 0, 1, 1, 5, 40))] = rng.choice(choices)
    return bytes(content)


def test_text(read):
    n_read = 0
    for seed in range(RUNS):
        rng = random.Random(seed)
        content = mutated(rng.choice(list(FORMS.values())), rng)
        options = {"bag": rng.choice(["id", None])}
        options |= rng.choice(OPTIONS) | rng.choice(OPTIONS)
        try:
            assert np.isfinite(read(content, **options).samples).all()
        except km.KmedistError:
            continue
        except Exception as error:
            raise AssertionError(f"seed {seed}: {content!r} with {options}") from error
        n_read += 1
    # Some damage is harmless, so a reader that refuses everything is wrong too.
    assert n_read > RUNS / 20


def test_random_tables_are_read_exactly_and_a_stray_word_is_refused(read):
    for seed in range(RUNS // 10):
        rng = random.Random(seed)
        values = [[rng.randint(-4000, 4000) / 8 for _ in "xy"] for _ in range(rng.randint(20, 40))]
        rows = [["id", "x", "y"], *([f"b{i // 5}", *row] for i, row in enumerate(values))]
        dialect = {
            "delimiter": rng.choice(",;\t|"),
            "lineterminator": rng.choice(["\n", "\r\n", "\r"]),
            "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        }
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        bags = read(as_text(rows, dialect).encode(encoding))
        assert bags.samples.tolist() == values, f"seed {seed}"
        assert np.repeat(bags.ids, bags.sizes).tolist() == [row[0] for row in rows[1:]]
        rows[rng.randint(3, len(rows) - 2)][rng.choice([1, 2])] = "1.5oops"
        with pytest.raises(km.KmedistError, match="oops"):
            read(as_text(rows, dialect).encode(encoding))


def test_damaged_workbooks(tmp_path):
    original = Path(__file__).with_name("merged.xls").read_bytes()
    for seed in range(RUNS // 2, RUNS * 2 // 3):
        rng = random.Random(seed)
        content = bytearray(original)
        for _ in range(3):
            content[rng.randrange(8, 2200)] = rng.randrange(256)
        (tmp_path / "a.xls").write_bytes(content)
        with suppress(km.KmedistError):
            km.read_table(tmp_path / "a.xls")


def as_text(rows, dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def altered(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value))
        rest = {name: item for name, item in value.items() if name != key}
        return rest if rng.random() < 0.2 else rest | {key: altered(value[key], rng)}
    return rng.choice([None, -1, 1e99, "", "../x", [], {}, True, [value], {"name": value}])


def test_a_stores_metadata(tmp_path):
    bags = spread_bags(0, 6, 3, ids=list("abcdef"))
    bags[:3].save(tmp_path / "bags")
    bags[3:].save(tmp_path / "bags", append=True)
    km.SMMClassifier(C=1).fit(bags).save(tmp_path / "model")
    metadata = {name: sorted((tmp_path / name).rglob("zarr.json")) for name in ("bags", "model")}
    for seed in range(RUNS // 2):
        rng = random.Random(seed)
        store = tmp_path / rng.choice(["bags", "model"])
        path = rng.choice([store / "zarr.json", rng.choice(metadata[store.name])])
        original = path.read_bytes()
        path.write_bytes(
            mutated(original, rng)
            if seed % 2
            else json.dumps(altered(json.loads(original), rng)).encode()
        )
        with suppress(km.KmedistError):
            loaded = km.load(store)
            assert (
                (loaded.classes_.tolist() == ["narrow", "wide"])
                if store.name == "model"
                else len(loaded) == 6
            )
        path.write_bytes(original)
    assert km.load(tmp_path / "bags").ids.tolist() == list("abcdef")
    assert km.load(tmp_path / "model").classes_.tolist() == ["narrow", "wide"]
