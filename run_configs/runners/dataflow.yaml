# See docs/clusters.md. The job's inputs and output must be on gs://.
runner: DataflowRunner
project: ${GCP_PROJECT}
region: ${GCP_REGION}
temp_location: gs://${GCS_BUCKET}/dataflow-temp
machine_type: n2-standard-4
max_num_workers: ${MAX_WORKERS:-8}
