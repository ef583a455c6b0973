# A Flink cluster with a Python worker pool beside each TaskManager. See docs/clusters.md.
runner: FlinkRunner
flink_job_server_jar: ${FLINK_JOB_SERVER_JAR}
flink_master: ${FLINK_MASTER}
flink_version: "2.2"
parallelism: ${FLINK_SLOTS}
sdk_worker_parallelism: ${FLINK_SLOTS_PER_TASK_MANAGER:-0} # Python processes; 0 is by the cores
environment_type: EXTERNAL
environment_config: localhost:50000
number_of_execution_retries: 3
