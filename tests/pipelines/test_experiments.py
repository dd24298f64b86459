"""Each experiment in quick mode. The outside data have generated stand-ins, in the same formats."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image


@pytest.fixture
def experiment(pipeline, tmp_path):
    def run(name, arguments=""):
        done = pipeline(f"experiments/{name}.py", f"{arguments} --quick -o out")
        table = (tmp_path / f"out/{name}.md").read_text(encoding="utf-8")
        assert " ± " in table
        assert "nan" not in table
        assert (tmp_path / f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        return pd.read_csv(tmp_path / f"out/{name}.csv"), done.stdout

    return run


def test_boundaries_are_the_same_on_a_cluster(experiment, scheduler):
    runs, _ = experiment("boundaries")
    assert runs.groupby(["covariances", "learner"]).accuracy.mean().gt(80).sum() == 6
    # This worker has two threads, and cannot import the scripts' modules.
    again, _ = experiment("boundaries", f"--scheduler {scheduler}")
    pd.testing.assert_frame_equal(
        *(each.drop(columns=["train_seconds", "test_seconds"]) for each in (runs, again))
    )


def test_gaussian_kernels_lie_between_chance_and_the_bayes_rule(experiment, scheduler):
    runs, _ = experiment("gaussian_kernels", f"--scheduler {scheduler}")
    accuracy = runs.groupby(["embedding", "level2"]).accuracy.mean()
    ceiling = runs.accuracy[runs.embedding == "Bayes rule"].mean()
    assert (len(accuracy), runs["map"].nunique()) == (12, 3)
    assert 85 < ceiling < 93
    assert accuracy.between(65, ceiling).all()
    assert accuracy["RBF", "RBF"] > accuracy["linear"].max()


def test_usps_tells_bars_from_rings(experiment, scheduler, tmp_path):
    rng = np.random.default_rng(0)
    digits = np.array([3, 8] * 15)
    y, x = np.indices((16, 16)).reshape(2, -1) - 7.5
    shapes = np.where(
        digits[:, None] == 3, (abs(x) < 2) & (abs(y) < 6), abs(np.hypot(x, y) - 5) < 1.5
    )
    for name in ("zip.train.gz", "zip.test"):
        pixels = np.clip(2 * shapes - 1 + rng.normal(scale=0.3, size=shapes.shape), -1, 1)
        np.savetxt(tmp_path / name, np.c_[digits, pixels], fmt="%.4f", newline=" \n")
    runs, _ = experiment("usps", f". --scheduler {scheduler}")
    accuracy = runs.groupby(["transform", "learner"]).accuracy.mean()
    assert len(accuracy) == 12
    assert accuracy.min() > 80
    assert (runs.train_seconds > 0).all()


def test_scenes_tells_stripes_apart_and_leaves_out_repeats(experiment, scheduler, tmp_path):
    rng = np.random.default_rng(0)
    (y, x) = np.indices((48, 64))
    for name, along in {"across": y, "upright": x, "slanted": (x + y) / 2**0.5}.items():
        for folder in (tmp_path / "scenes/train" / name, tmp_path / "scenes/test" / name.title()):
            folder.mkdir(parents=True)
            for i in range(7):
                stripes = 128 + 40 * np.sin(rng.uniform(0.5, 1) * along + rng.uniform(0, 7))
                Image.fromarray(np.uint8(stripes + rng.uniform(-70, 70, x.shape))).save(
                    folder / f"{i}.jpg"
                )
    with Image.open(tmp_path / "scenes/train/across/0.jpg") as image:
        image.save(tmp_path / "scenes/test/Across/compressed_again.jpg", quality=60)
    runs, printed = experiment("scenes", f"scenes --scheduler {scheduler}")
    assert "Left out 1 of 43 images" in printed
    assert "42 images of across, slanted, upright" in printed
    assert runs.groupby("learner").accuracy.mean().gt(90).sum() == 6


@pytest.mark.parametrize("name", ["usps", "scenes"])
def test_missing_data_exits_with_2(pipeline, name):
    assert "where to get" in pipeline(f"experiments/{name}.py", "absent -o out", status=2).stderr
