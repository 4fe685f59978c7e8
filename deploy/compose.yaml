# A Dask cluster on one machine. No port is published. See README.md beside this file.
name: dfisher

x-dfisher: &dfisher
  image: dfisher
  pull_policy: never
  init: true
  user: ${RUN_AS:-1000:1000}
  working_dir: /tmp
  environment:
    DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
    # Passed on only where they are set.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_ENDPOINT_URL:
  volumes:
    - ${DATA:?set DATA to the directory of images}:/data:ro
    - ${RUNS:?set RUNS to an output directory}:/runs

services:
  scheduler:
    <<: *dfisher
    command: [dask, scheduler, --port, "8786", --no-dashboard]

  worker:
    <<: *dfisher
    # 0.9 of the container's limit. Dask's default divides that limit by the host's core count.
    command: [dask, worker, --nthreads=1, --memory-limit=0.9, --no-dashboard]
    depends_on: [scheduler]
    restart: on-failure
    deploy:
      replicas: ${WORKERS:-4}
      resources:
        limits:
          memory: ${WORKER_MEMORY:-4G}

  dfisher:
    <<: *dfisher
    entrypoint: [dfisher]
    command: [--help]
    depends_on: [worker]
    profiles: [client]
