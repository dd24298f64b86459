import pkgutil
from collections import Counter
from importlib import import_module

import pandas as pd
import pytest

import kmedist as km
from kmedist.read import formats
from kmedist.read.formats.registry import FORMATS, format_by_extension, without_extension

FRAME = pd.DataFrame({"u": [0.5, 2.0], "v": [3.0, 1.5]})


def test_every_format_is_registered():
    names = [module.name for module in pkgutil.iter_modules(formats.__path__)]
    modules = [import_module(f"{formats.__name__}.{name}") for name in names]
    assert {module.FORMAT for module in modules if hasattr(module, "FORMAT")} == set(FORMATS)


def test_no_two_formats_share_a_name_or_an_extension():
    assert len({file_format.name for file_format in FORMATS}) == len(FORMATS)
    counts = Counter(extension for file_format in FORMATS for extension in file_format.extensions)
    assert max(counts.values()) == 1


def test_extensions_are_known_whatever_their_case_and_compression():
    assert format_by_extension("a.b.PQ.gz").name == "parquet"
    assert without_extension("a.b.PQ.gz") == "a.b"
    assert format_by_extension("a.b") is None


def test_the_content_decides_the_format_and_its_options(tmp_path):
    path = tmp_path / "misnamed.csv"
    FRAME.to_parquet(path)
    table = km.read_table(path, names="p,q")
    assert table.columns == ("p", "q")
    assert table.values.tolist() == FRAME.to_numpy().tolist()
    with pytest.raises(km.KmedistError, match="--delimiter. does not apply"):
        km.read_table(path, delimiter=";")
