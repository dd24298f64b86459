"""Start Dask workers as Slurm jobs, with TLS, and run a kmedist command or pipeline on them.

python deploy/slurm/on_slurm.py --certificates ~/certificates --jobs 10 -- \\
    kmedist embed cells.zarr -o e.zarr
"""

import argparse
import os
import subprocess
import sys

from dask_jobqueue import SLURMCluster
from distributed import Security

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument(
    "--certificates", required=True, help="a folder from make-certificates.sh that every node sees"
)
parser.add_argument("--jobs", type=int, default=4, help="how many Slurm jobs")
parser.add_argument(
    "--cores", type=int, default=8, help="for each job, which runs a worker on each"
)
parser.add_argument("--memory", default="16GB", help="for each job")
parser.add_argument("--walltime", default="08:00:00")
parser.add_argument("--queue", help="the partition")
parser.add_argument("--interface", help="the network to use, such as ib0")
parser.add_argument("command", nargs="+")
args = parser.parse_args()

authority, certificate, key = (
    os.path.abspath(f"{args.certificates}/{name}")
    for name in ("ca.pem", "member.pem", "member.key")
)
files = {
    f"tls_{role}_{part}": path
    for role in ("scheduler", "worker", "client")
    for part, path in (("cert", certificate), ("key", key))
}
with SLURMCluster(
    cores=args.cores,
    processes=args.cores,
    memory=args.memory,
    walltime=args.walltime,
    queue=args.queue,
    interface=args.interface,
    protocol="tls://",
    security=Security(require_encryption=True, tls_ca_file=authority, **files),
    scheduler_options={"dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
) as cluster:
    cluster.scale(jobs=args.jobs)
    cluster.wait_for_workers(1)
    flags = [
        "--scheduler",
        cluster.scheduler_address,
        "--tls-ca-file",
        authority,
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
    ]
    status = subprocess.run([*args.command, *flags]).returncode
sys.exit(status)
