import os
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

MAX_TEST_PROCESSES = 4


def pytest_xdist_auto_num_workers(config):
    """Parallelise only the whole quick tier. Slow tests start clusters that need the cores."""
    if config.option.markexpr != "not slow" or config.args_source == config.ArgsSource.ARGS:
        return 0
    return min(os.process_cpu_count(), MAX_TEST_PROCESSES)


@pytest.fixture(scope="session")
def sample_data():
    """The directory of real photographs: VOC2007, imagenet and caltech."""
    directory = os.environ.get("DFISHER_SAMPLE_DATA")
    if not directory:
        pytest.skip("DFISHER_SAMPLE_DATA is not set to the directory of real photographs")
    return Path(directory)


@pytest.fixture(scope="module")
def client():
    """A client of two single-threaded workers in this process.

    Even an idle cluster draws from the global `random` module (in `dask.sizeof`), which Hypothesis
    reports as an error. So the scope is one module, whose `@given` tests must come first.
    """
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(processes=False, n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster, set_as_default=False) as threaded_client,
    ):
        yield threaded_client
