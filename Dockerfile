# One image for Dataflow workers, Flink's Python worker pool, and scheduled drivers:
#   docker build --tag recordmill:0.3.0 .
# Beam's version and Python's minor version must be those of the machine that submits the job.
ARG PYTHON_VERSION=3.11
FROM apache/beam_python${PYTHON_VERSION}_sdk:2.78.0 AS beam

FROM python:${PYTHON_VERSION}-slim
COPY . /tmp/recordmill
RUN pip install --no-cache-dir -c /tmp/recordmill/constraints.txt \
    "/tmp/recordmill[arrays,aws,dask,gcp,hdf5,proteins,slides]" \
    && rm -rf /tmp/recordmill

# Runners start a worker through Beam's boot program. A driver overrides it with "recordmill".
COPY --from=beam /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
