"""Each test injects a fault. The run must end with the vectors and scores of the reference run."""

import csv
import os
import resource
import shutil
import signal

import cv2
import dask.config
import numpy as np
import pytest
import tiny
from faults import CRASHING_HEIGHT, CrashingResult, SignalInjector
from servers import wait_until

import dfisher
from dfisher.execution.cluster import Cluster
from dfisher.execution.dask_executor import DaskExecutor

pytestmark = pytest.mark.slow

# Each stage, with the number of tasks that a worker starts there before the signal is sent.
STAGES = {"Sampling": 2, "Fitting": 8, "Encoding": 2, "Auditing": 1, "Training": 25, "Scoring": 2}
CHECKPOINT_EVERY_STEP = {"DASK_DFISHER__CHECKPOINT_SECONDS": "0"}


def wait_for_exit(process, status=0):
    assert process.wait(300) == status, process.read_log()
    assert "Traceback" not in process.read_log()
    return process.read_log()


def test_run_survives_a_worker_crash_in_each_stage(cluster, corpus, expected_outcome, tmp_path):
    output_directory = tmp_path / "run"
    cluster.register_plugin(SignalInjector(output_directory, tmp_path, STAGES))
    with dask.config.set({"dfisher.checkpoint-seconds": 0}):
        dfisher.run(output_directory, **tiny.build_run_arguments(corpus), client=cluster)
    assert all((tmp_path / stage).exists() for stage in STAGES)
    tiny.assert_same_outcome(tiny.read_outcome(corpus, output_directory), expected_outcome)


def test_pinned_task_is_recomputed_after_all_workers_crash(cluster):
    executor = DaskExecutor(Cluster(cluster))
    pinned = executor.submit(os.getpid, worker_index=0)
    [first_pid] = executor.gather([pinned])
    for pid in cluster.run(os.getpid).values():
        os.kill(pid, signal.SIGKILL)
    assert executor.gather([executor.submit(int, pinned)]) != [first_pid]


def test_pinned_result_is_recomputed_if_all_workers_crash_during_its_transfer(cluster, tmp_path):
    executor = DaskExecutor(Cluster(cluster))
    pids = list(cluster.run(os.getpid).values())
    pinned = executor.submit(CrashingResult, pids, tmp_path / "crashed", worker_index=0)
    assert executor.gather([pinned]) == ["transferred"]
    assert (tmp_path / "crashed").exists()


def test_run_resumes_after_a_client_crash_in_each_stage(
    cluster, processes, corpus, expected_outcome, tmp_path
):
    output_directory, finished = tmp_path / "run", {}
    arguments = [
        *tiny.build_command(corpus, output_directory),
        "--scheduler",
        cluster.scheduler.address,
    ]
    for stage, task_number in STAGES.items():
        client = processes.start_dfisher(*arguments, env=CHECKPOINT_EVERY_STEP)
        task_number *= 2 if stage == "Training" else 1
        cluster.register_plugin(
            SignalInjector(output_directory, tmp_path, {stage: task_number}, target_pid=client.pid)
        )
        wait_for_exit(client, -signal.SIGKILL)
        wait_until(lambda: not any(cluster.run(count_executing_tasks).values()))
        assert dfisher.inspect(output_directory).active_stage.startswith(stage)
        if stage in ("Fitting", "Training"):
            assert list(output_directory.glob("checkpoints/**/zarr.json"))
        finished = tiny.get_artifact_stamps(output_directory) | finished

    wait_for_exit(processes.start_dfisher(*arguments))
    assert finished.items() <= tiny.get_artifact_stamps(output_directory).items()
    assert not (output_directory / "checkpoints").exists()
    tiny.assert_same_outcome(tiny.read_outcome(corpus, output_directory), expected_outcome)


def count_executing_tasks(dask_worker):
    return len(dask_worker.state.executing)


@pytest.mark.parametrize(
    "corrupt", [lambda file: file.unlink(), tiny.flip_bit], ids=["deleted", "bit"]
)
@pytest.mark.parametrize("finished", [True, False], ids=["finished", "unfinished"])
def test_corrupt_chunk_is_recomputed(
    cluster, corpus, expected_outcome, tmp_path, caplog, corrupt, finished
):
    with dfisher.Run(tmp_path, **tiny.build_run_arguments(corpus), client=cluster) as run:
        run.evaluate() if finished else run.encode()
        file, artifact = tiny.find_largest_chunk(tmp_path)
        before = tiny.get_artifact_stamps(tmp_path)
        corrupt(file)
        (run.vary({}) if finished else run).evaluate()
    assert f"{artifact} is corrupt" in caplog.text
    assert {name for name, _ in before.items() - tiny.get_artifact_stamps(tmp_path).items()} == {
        artifact
    }
    tiny.assert_same_outcome(tiny.read_outcome(corpus, tmp_path), expected_outcome)


def test_run_resumes_after_the_disk_fills(cluster, processes, corpus, expected_outcome, tmp_path):
    def limit_file_size(size):
        """Writes beyond `size` bytes fail midway, as on a full disk. This needs no privileges."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    arguments = [*tiny.build_command(corpus, tmp_path), "--scheduler", cluster.scheduler.address]
    cluster.run(limit_file_size, 500_000)
    try:
        assert "The storage is full" in wait_for_exit(processes.start_dfisher(*arguments), 1)
    finally:
        cluster.run(limit_file_size, resource.RLIM_INFINITY)
    assert not list(tmp_path.rglob("*.partial"))
    dfisher.run(tmp_path, **tiny.build_run_arguments(corpus), client=cluster)
    tiny.assert_same_outcome(tiny.read_outcome(corpus, tmp_path), expected_outcome)


def test_concurrent_jobs_share_one_output_directory(
    cluster, processes, corpus, expected_outcome, tmp_path
):
    arguments = [*tiny.build_command(corpus, tmp_path), "--scheduler", cluster.scheduler.address]
    for job in [processes.start_dfisher(*arguments, env=CHECKPOINT_EVERY_STEP) for _ in range(2)]:
        wait_for_exit(job)
    tiny.assert_same_outcome(tiny.read_outcome(corpus, tmp_path), expected_outcome)


def test_interrupt_cancels_tasks_and_the_run_resumes(cluster, corpus, expected_outcome, tmp_path):
    output_directory = tmp_path / "run"
    stage = {"Training": 25}
    cluster.register_plugin(
        SignalInjector(output_directory, tmp_path, stage, os.getpid(), signal.SIGINT)
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with dfisher.Run(output_directory, **tiny.build_run_arguments(corpus), client=cluster) as run:
        with pytest.raises(KeyboardInterrupt) as retained_traceback:
            run.evaluate()
        signal.signal(signal.SIGINT, handler)
        wait_until(
            lambda: not cluster.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
        del retained_traceback
        run.evaluate()
    tiny.assert_same_outcome(tiny.read_outcome(corpus, output_directory), expected_outcome)


def test_image_that_crashes_its_worker_is_skipped(cluster, corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "corpus")
    crashing_image = tmp_path / "corpus/test/boat/crashing.png"
    cv2.imwrite(crashing_image, np.zeros((CRASHING_HEIGHT, 100), np.uint8))
    channels = {"channels.sift.descriptor": "faults:CrashingSift"}
    arguments = tiny.build_run_arguments(tmp_path / "corpus", **channels)
    del arguments["settings"]["channels.sift.step"]
    dfisher.run(tmp_path / "run", **arguments, client=cluster)

    with open(tmp_path / "run/skipped.csv") as file:
        skipped = {row["image"]: row["reason"] for row in csv.DictReader(file)}
    assert skipped.pop(str(crashing_image)) == "crashes the worker that reads it (signal 9)"
    assert [name.rpartition("/")[2] for name in skipped] == ["interrupted.jpg"]

    scores = dfisher.Model.load(tmp_path / "run").predict(crashing_image.parent, client=cluster)
    assert list(scores.index[scores.isna().any(axis=1)]) == [str(crashing_image)]
