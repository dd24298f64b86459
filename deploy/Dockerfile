# From the repository's root: docker build -f deploy/Dockerfile -t kmedist .
FROM python:3.12-slim

COPY pyproject.toml README.md /source/
COPY kmedist /source/kmedist
RUN pip install --no-cache-dir '/source[s3]' && useradd --create-home --uid 1000 kmedist

COPY deploy/dask.yaml /etc/dask/kmedist.yaml
COPY pipelines /home/kmedist/pipelines
USER 1000
WORKDIR /home/kmedist
# The package's own folder is read-only, and compiled loops have to go somewhere.
ENV NUMBA_CACHE_DIR=/tmp/numba
CMD ["kmedist", "doctor"]
