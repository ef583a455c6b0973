# Flink inside the job server's process, on this machine. See docs/clusters.md.
runner: FlinkRunner
flink_job_server_jar: ${FLINK_JOB_SERVER_JAR}
