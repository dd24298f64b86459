import pandas as pd

import kmedist as km
from tests.reference import assert_close, long_table, spread_bags


def test_classify_bags_predicts_the_same_everywhere(pipeline, scheduler, tmp_path):
    long_table(spread_bags(0, 60, size=3000)).to_parquet(tmp_path / "cells.parquet")
    places = {"threads": "", "local": "--workers 2", "apart": f"--scheduler {scheduler}"}
    for name, flags in places.items():
        pipeline("classify_bags.py", f"cells.parquet --bag bag --label label -o {name} {flags}")
    threads, *others = (pd.read_parquet(tmp_path / name / "predictions.parquet") for name in places)
    assert (threads.label == threads.prediction).all()
    for other in others:
        pd.testing.assert_frame_equal(other, threads, atol=1e-5)


def test_a_mistake_exits_with_2(pipeline):
    assert "no file" in pipeline("classify_bags.py", "absent.csv --bag a --label b -o out", status=2).stderr


def test_gram_matrix(pipeline, scheduler, tmp_path):
    long_table(bags := spread_bags(0)).to_csv(tmp_path / "cells.csv", index=False)
    done = pipeline("gram_matrix.py", f"cells.csv --bag bag --label label -o gram --scheduler {scheduler}")
    assert "cross-validation on 40 bags" in done.stdout
    assert_close(km.load(tmp_path / "gram").values.compute(), km.gram(bags).values.compute())
