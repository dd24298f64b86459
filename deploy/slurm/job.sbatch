#!/bin/bash
# From the repository's root, with kmedist and dask-jobqueue in the active environment:
#   sbatch deploy/slurm/job.sbatch --certificates ~/certificates --jobs 10 -- kmedist fit cells.zarr -o model.zarr
# This job holds the client and the scheduler, and submits the workers.
#SBATCH --job-name=kmedist
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=08:00:00

# Status 75 is a failure worth retrying, and the job resumes from its store.
for attempt in 1 2 3; do
  python deploy/slurm/on_slurm.py "$@"
  status=$?
  [ "$status" = 75 ] || break
  sleep 60
done
exit "$status"
