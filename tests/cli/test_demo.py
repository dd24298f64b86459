def test_demo(cli):
    found = cli("demo --json").json
    assert found["metrics"]["accuracy"] > 0.93
    assert 0.2 < found["baselines"]["svm_on_means"]["accuracy"] < 0.5
    assert found["warnings"] == []
