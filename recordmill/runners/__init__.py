"""Where pipelines run: local workers, Dask and SLURM, Flink and Dataflow."""
