# Runs as a Cytomine task when given no arguments, and as a job when given a job's.
FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY connector connector
COPY apps/entrypoint.py apps/
COPY docker/install.sh docker/
RUN sh docker/install.sh /opt/histolink cpu

FROM python:3.14-slim
COPY --from=build /opt/histolink /opt/histolink
# Singularity mounts the image read-only, so compiled loops go to the temporary folder.
ENV PATH=/opt/histolink/bin:$PATH NUMBA_CACHE_DIR=/tmp/histolink-numba
RUN useradd --create-home --uid 1000 histolink && install -d -o histolink /inputs /outputs
USER 1000
ENTRYPOINT ["/opt/histolink/bin/python", "/opt/histolink/entrypoint.py"]
