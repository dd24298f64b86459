from collections import Counter
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pytest

import kmedist as km
from kmedist.read.files import File, open_content
from kmedist.read.formats.arrow_types import arrow_batch
from kmedist.read.formats.registry import FORMATS, FileFormat, format_name_of, without_extension
from kmedist.read.names import column_names
from kmedist.read.raw_table import Part, RawTable

FRAME = pd.DataFrame({"u": [0.5, 2.0], "v": [3.0, 1.5]})


# All that a new format takes, from here to FEATHER.
@dataclass
class FeatherPart(Part):
    name: str
    n_bytes: int
    file: File
    batch: int

    def read_batch(self, columns, numbers=()):
        with open_content(self.file, "Feather") as content:
            batch = pa.ipc.open_file(content).get_batch(self.batch)
            return arrow_batch(batch.column(j) for j in columns)


def open_feather(opened, options):
    file = opened.file
    with open_content(file, "Feather") as content:
        reader = pa.ipc.open_file(content)
    count = reader.num_record_batches
    parts = [FeatherPart(file.name, file.size // count, file, i) for i in range(count)]
    return [RawTable(file.name, column_names(reader.schema.names), parts)]


FEATHER = FileFormat(open_feather, ("feather",), lambda opened: opened.magic[:6] == b"ARROW1")


def test_a_new_format_is_a_function_and_an_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "feather", FEATHER)
    FRAME.to_feather(tmp_path / "a.feather", chunksize=1)
    (FRAME + 1).to_feather(tmp_path / "b.feather")
    bags = km.read_bags(tmp_path)
    assert (bags.ids.tolist(), bags.columns) == (["a", "b"], ("u", "v"))
    assert bags.samples.tolist() == [[0.5, 3], [2, 1.5], [1.5, 4], [3, 2.5]]
    (tmp_path / "b.feather").write_bytes(b"ARROW1 and no more")
    with pytest.raises(km.KmedistError, match="Cannot read .*b.feather as Feather"):
        km.read_bags(tmp_path)


def test_no_two_formats_share_an_extension():
    counts = Counter(extension for each in FORMATS.values() for extension in each.extensions)
    assert max(counts.values()) == 1


def test_extensions_are_known_whatever_their_case_and_compression():
    assert format_name_of("a.b.PQ.gz") == "parquet"
    assert without_extension("a.b.PQ.gz") == "a.b"
    assert format_name_of("a.b") is None


def test_the_content_decides_the_format_and_its_options(tmp_path):
    path = tmp_path / "misnamed.csv"
    FRAME.to_parquet(path)
    table = km.read_table(path, names="p,q")
    assert table.columns == ("p", "q")
    assert table.values.tolist() == FRAME.to_numpy().tolist()
    with pytest.raises(km.KmedistError, match="--delimiter. does not apply"):
        km.read_table(path, delimiter=";")
