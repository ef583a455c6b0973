# Starts workers as SLURM batch jobs, and cancels them at the end. See docs/slurm.md.
runner: DaskRunner
dask_cluster: slurm
dask_queue: ${QUEUE:-} # the partition; empty is the cluster's default
dask_account: ${ACCOUNT:-}
dask_jobs: ${JOBS:-2}
dask_cores: ${CORES:-4} # for each job, with a worker on each
dask_memory: ${MEMORY:-} # for each job; empty is 2 GiB a core
dask_walltime: ${WALLTIME:-01:00:00} # a job that reaches it is replaced
dask_directives: # more options for sbatch
#  - --qos=short
#  - --mem-per-cpu=3G # takes the place of --mem
dask_prologue: # shell lines to run before the workers
#  - module load python
