import pytest

import kmedist as km
from kmedist.read import limits


@pytest.fixture
def read(tmp_path):
    def read(text, labels=None, name="data.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        if labels is not None:
            (tmp_path / "labels.csv").write_text(labels)
            options["label_table"] = tmp_path / "labels.csv"
        return km.read_bags(tmp_path / name, **{"bag": "id", **options})

    return read


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a small file take many tasks."""
    monkeypatch.setattr(limits, "PART_BYTES", 3000)
