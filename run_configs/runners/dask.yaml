# A Dask cluster that is running already. See docs/clusters.md.
runner: DaskRunner
dask_client_address: ${DASK_SCHEDULER_ADDRESS}
