import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import tiny
from distributed import Client
from servers import find_free_port

import dfisher

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def environment():
    """No test, and no process that one starts, may look for real credentials."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return tiny.draw_corpus_subset(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def reference_run(corpus, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("reference")
    dfisher.run(output_directory, **tiny.build_run_arguments(corpus), workers=1)
    return output_directory


@pytest.fixture(scope="session")
def expected_outcome(corpus, reference_run):
    return tiny.read_outcome(corpus, reference_run)


class ProcessManager(ExitStack):
    """Starts each program in its own directory, and kills it and its children on exit."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.process_count = directory, 0

    def start_program(self, *arguments, env=None, **options):
        self.process_count += 1
        working_directory = self.directory / f"process-{self.process_count}"
        working_directory.mkdir()
        with open(working_directory / "log", "w") as log:
            process = psutil.Popen(
                list(map(str, arguments)),
                cwd=working_directory,
                env=os.environ | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                **options,
            )
        process.read_log = (working_directory / "log").read_text
        self.callback(self.kill_tree, process)
        return process

    def start_python(self, *arguments, **options):
        return self.start_program(sys.executable, *arguments, **options)

    def start_dfisher(self, *arguments, **options):
        return self.start_python("-m", "dfisher", *arguments, **options)

    def start_scheduler(self, **options):
        address = f"tcp://127.0.0.1:{find_free_port()}"
        file = self.directory / f"scheduler-{self.process_count}.json"
        process = self.start_python(
            *("-m", "dask", "scheduler", "--host", address, "--scheduler-file", file),
            *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
            **options,
        )
        process.address, process.file = address, file
        return process

    def start_worker(self, address, *arguments, **options):
        return self.start_python(
            *("-m", "dask", "worker", address, "--host", "127.0.0.1", "--nthreads", 1),
            *("--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--memory-limit", "2GB"),
            *arguments,
            **options,
        )

    @staticmethod
    def kill_tree(process):
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@pytest.fixture
def processes(tmp_path_factory):
    with ProcessManager(tmp_path_factory.mktemp("processes")) as manager:
        yield manager


@pytest.fixture(scope="session")
def _session_cluster(environment, tmp_path_factory):
    with ProcessManager(tmp_path_factory.mktemp("cluster")) as manager:
        scheduler = manager.start_scheduler()
        workers = [manager.start_worker(scheduler.address) for _ in range(2)]
        with Client(scheduler.address, set_as_default=False, timeout=120) as client:
            client.file = scheduler.file
            client.log_readers = [process.read_log for process in (scheduler, *workers)]
            yield client


@pytest.fixture
def cluster(_session_cluster):
    """A client of `dask scheduler` and two `dask worker`s, all started separately."""
    _session_cluster.wait_for_workers(2, timeout=120)
    yield _session_cluster
    with suppress(ValueError):
        _session_cluster.unregister_worker_plugin("signal-injector")
