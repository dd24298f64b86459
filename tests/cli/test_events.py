import pandas as pd

from tests.events import orders_and_labels


def test_tables_are_stored_fitted_and_scored_at_a_new_cutoff(cli):
    orders, labels = orders_and_labels(30)
    orders[:300].to_csv("old.csv", index=False)
    orders[300:].to_csv("new.csv", index=False)
    orders[::4].rename(columns={"amount": "hours"}).to_csv("tickets.csv", index=False)
    labels.to_csv("labels.csv", index=False)
    tables = "--table orders=old.csv --table tickets=tickets.csv"
    cli(f"ingest {tables} --bag customer --time when -o log")
    stored = cli("ingest --table orders=new.csv --table tickets=tickets.csv --append -o log --json")
    assert stored.json["n_samples"] == len(orders) + len(orders[::4])

    refusal = cli("fit log --label-table labels.csv --label churn -o model", status=2)
    assert "--cutoff as_of" in " ".join(refusal.err.split())
    cli("fit log --label-table labels.csv --label churn --cutoff as_of -o model")
    cli("predict model log --cutoff 2024-08-01 -o one.csv")
    cli("predict model log --label-table labels.csv -o all.csv")

    one = pd.read_csv("one.csv").set_index("customer")
    last = pd.read_csv("all.csv").query("as_of == '2024-08-01'").set_index("customer")
    assert set(one["cutoff"]) == {"2024-08-01"}
    pd.testing.assert_series_equal(one["score_1"][last.index], last["score_1"], atol=1e-5)
    assert (
        "would be lost"
        in cli("predict model --table a=old.csv -o old.csv --overwrite", status=2).err
    )
