"""Stages, dry runs and the run context."""

import threading

import pytest

from kmedist import context
from kmedist.compute.dry_run import is_dry_run, plan_job
from kmedist.compute.execution import run_graph, run_jobs
from kmedist.compute.graphs import add_task, add_tree, sum_parts
from kmedist.compute.progress import Stage
from kmedist.errors import KmedistWarning, warn, withholding_warnings


def test_a_dry_run_stops_at_the_first_long_stage_and_tries_a_few_of_its_terms():
    tried = set()

    def job():
        run_jobs([int], Stage("Embedding"))
        graph = {}
        terms = [add_task(graph, ("t", i), lambda i: tried.add(i) or i, i=i) for i in range(16)]
        run_graph(
            graph,
            [add_tree(graph, terms, sum_parts)],
            Stage("Any", is_long=True, sample_keys=terms),
        )
        raise AssertionError("the job went on")

    plan = plan_job(job, n_threads=2)
    assert (plan.stage, plan.n_tasks, plan.n_threads) == ("Any", 21, 2)
    assert tried == {0, 6, 12}
    assert not is_dry_run()
    assert plan_job(lambda: run_jobs([int], "Short"), n_threads=2) is None


def test_warnings_are_withheld_in_a_jobs_tasks_but_not_in_other_threads():
    def job():
        run_jobs([lambda: warn("in-task", "From a task.")], None)
        thread = threading.Thread(target=warn, args=("elsewhere", "From another thread."))
        thread.start()
        thread.join()

    with pytest.warns(KmedistWarning) as shown, withholding_warnings() as withheld:
        job()
    assert [warning.code for warning in withheld] == ["in-task"]
    assert [warning.message.code for warning in shown] == ["elsewhere"]
    assert context.current() == context.RunContext()
