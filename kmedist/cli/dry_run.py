"""What --dry-run prints in place of a command's result."""

from collections.abc import Callable
from dataclasses import asdict

from kmedist.cli.outputs import Result


def planned(job: Callable[[], object]) -> Result:
    """Run a job as far as its first long stage, and describe what that stage would take."""
    from dask.utils import format_bytes, format_time

    from kmedist.compute.dry_run import plan_job
    from kmedist.compute.planning import Resources

    plan = plan_job(job, Resources.current().threads)
    if plan is None:
        return Result({"plan": None}, "This job has no long stage. Nothing was written.")
    duration = format_time(plan.seconds)
    lines = [
        f"stage            {plan.stage}",
        f"tasks            {plan.n_tasks:,}",
        f"memory per task  up to {format_bytes(plan.task_bytes)}",
        f"output           {format_bytes(plan.output_bytes)}",
        f"time             about {duration} on {plan.n_threads} thread(s) like this machine's",
        "Any later stage, such as the solver, comes on top. Nothing was written.",
    ]
    return Result({"plan": asdict(plan)}, "\n".join(lines))
