import operator

import dask
import numpy as np
import pytest
from distributed import Client

import kmedist as km
from kmedist.compute.bundles import bundle_tasks, split_bundle
from kmedist.compute.dask_internals import block_keys
from kmedist.compute.execution import compute
from kmedist.compute.graphs import add_task, add_value, array_of, graph_of, map_rows, unique_name
from tests.reference import assert_close, random_bags


def chains(count, middle="step"):
    """Result i is 10 × (i + i + 1), so neighbours share a source."""
    graph, source, step, end = {}, unique_name(middle), unique_name("add"), unique_name("end")
    factor = add_value(graph, unique_name("factor"), 10)
    sources = [add_task(graph, (source, i), lambda i: i, i=i) for i in range(count + 1)]
    sums = [add_task(graph, (step, i), operator.add, *sources[i : i + 2]) for i in range(count)]
    return graph, [
        add_task(graph, (end, i), operator.mul, factor, key) for i, key in enumerate(sums)
    ]


@pytest.mark.parametrize(
    ("count", "threads", "bundles"), [(10, 2, 10), (200, 2, 16), (2000, 3, 63)]
)
def test_bundles_give_every_result_in_order(count, threads, bundles):
    graph, keys = bundle_tasks(*chains(count, "read"), threads)
    assert len(keys) == bundles
    assert [each for part in dask.get(graph, keys) for each in part] == [
        20 * i + 10 for i in range(count)
    ]


def test_split_bundles_give_the_same_results():
    graph, keys = bundle_tasks(*chains(200, "read"), 2)
    expected = dask.get(graph, keys)
    n_tasks = len(graph)
    for key in keys:
        split_bundle(graph, key)
    assert len(graph) > 5 * n_tasks
    assert dask.get(graph, keys) == expected


def test_work_is_never_done_twice():
    assert bundle_tasks(*chains(100), 2) is None


def test_a_cluster_runs_a_stored_job_in_few_tasks(tmp_path, small_chunks, threaded_cluster):
    random_bags(0, 600).save(tmp_path / "bags")
    expected = km.embed(bags := km.load(tmp_path / "bags"), features=km.RandomFeatures(16))
    with threaded_cluster(2) as cluster, Client(cluster) as client:
        found = km.embed(bags, like=expected, store=tmp_path / "out")
        counts = client.run_on_scheduler(
            lambda dask_scheduler: {
                name: each.state_counts["memory"]
                for name, each in dask_scheduler.task_prefixes.items()
            }
        )
    assert found.values.npartitions > 50
    assert not any(name.startswith("kmedist-sums") for name in counts)
    assert_close(np.asarray(found.values), np.asarray(expected.values))


def test_a_job_within_a_task_does_not_wait_for_the_thread_that_it_holds(threaded_cluster):
    bags = random_bags(0)
    with threaded_cluster() as cluster, Client(cluster) as client:
        found = client.submit(km.mmd, bags).result(timeout=60)
    assert_close(found, km.mmd(bags))


@pytest.mark.parametrize("shared", [np.array([2.0]), [2.0]], ids=type)
def test_mapped_blocks_are_bundled_and_share_one_value(shared):
    graph = {}
    name = unique_name("ones")
    for block in range(40):
        add_task(graph, (name, block, 0), np.ones, shape=(2, 3))
    ones = array_of(graph, name, [[2] * 40, [3]], float)
    mapped = map_rows([ones, ones], lambda factor, a, b: factor[0] * (a + b), shared, 3, float)
    assert bundle_tasks(graph_of(mapped), block_keys(mapped), threads=2) is not None
    np.testing.assert_array_equal(compute(mapped), np.full((80, 3), 4.0))
