# One image for the scheduler, the workers and the client. From the repository's root:
#   docker build -f deploy/Dockerfile -t dfisher .
FROM python:3.15-slim

ARG EXTRAS=s3
COPY pyproject.toml README.md LICENSE /src/
COPY dfisher /src/dfisher
RUN pip install --no-cache-dir "/src[${EXTRAS}]" \
    && useradd --uid 1000 --create-home dfisher

# Any user may write here, so compiled kernels are kept whatever user the container runs as.
ENV NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib PYTHONUNBUFFERED=1
# Dask's profiler would share each worker's core with its tasks.
ENV DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False
USER 1000
WORKDIR /home/dfisher
CMD ["dfisher", "--help"]
