import numpy as np

from kmedist.cli.commands import demo


def test_demo(cli, monkeypatch):
    digits = demo._digits()
    # These four have much the same centre of ink, so the baseline does as badly as on all ten.
    few = digits[np.isin(digits.labels, [0, 1, 3, 8])][:280]
    monkeypatch.setattr(demo, "_digits", lambda: few)
    result = cli("demo --json").json
    assert result["metrics"]["accuracy"] > 0.93
    assert 0.2 < result["baselines"]["svm_on_means"]["accuracy"] < 0.5
    assert result["baselines"]["forest_on_summaries"]["accuracy"] > 0.6
    assert result["views"][0]["weight"] > 0
    assert result["warnings"] == []
