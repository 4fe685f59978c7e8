"""An interrupted fit resumes from its last checkpoint, and ends with the same result."""

from itertools import count

import dask.config
import numpy as np
import pytest
import stripes

import dfisher
from dfisher.execution.dask_executor import DaskExecutor
from dfisher.learners import linear_fits
from dfisher.maths.fisher.mixture import Gmm
from dfisher.maths.linear.sgd import Solver


class InjectedError(Exception):
    pass


@pytest.fixture
def open_run(client, tmp_path):
    source = stripes.draw_source(tmp_path / "a", 8, seed=0, noise=90)

    def open_run(name, settings):
        options = {"preset": "paper", "client": client, "progress": False}
        run = dfisher.Run(
            tmp_path / name, train={"a": source}, settings=stripes.SETTINGS, **options
        )
        return run.vary(settings)

    with dask.config.set({"dfisher.checkpoint-seconds": 0}):
        yield open_run


def count_calls(owner, method_name, action, fail_after=np.inf):
    """Count the method's calls during `action()`. Each call after `fail_after` calls raises."""
    method, counter = getattr(owner, method_name), count()

    def call_method(*arguments, **options):
        if next(counter) >= fail_after:
            raise InjectedError
        return method(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method_name, call_method)
        action()
    return next(counter)


@pytest.mark.parametrize("partition_count", [1, 2])
def test_sgd_resumes_after_the_last_completed_pass(open_run, tmp_path, partition_count):
    stripes.draw_source(tmp_path / "a", 4, seed=1, noise=90)  # 36 images make two chunks.
    settings = {"classifier": {"c": 4, "partitions": partition_count}}
    reference, resumed = open_run("reference", settings), open_run("run", settings)
    total = count_calls(Solver, "sweep", reference.train)

    completed = total - partition_count
    with pytest.raises(InjectedError):
        count_calls(Solver, "sweep", open_run("run", settings).train, fail_after=completed)

    assert count_calls(Solver, "sweep", resumed.train) == total - completed < completed
    np.testing.assert_array_equal(
        resumed.model.predict(tmp_path / "a"), reference.model.predict(tmp_path / "a")
    )
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize(("first", "second"), [(2, 1), (1, 2)])
def test_sgd_keeps_its_partitions_when_resumed_on_other_workers(
    open_run, tmp_path, monkeypatch, first, second
):
    stripes.draw_source(tmp_path / "a", 4, seed=1, noise=90)
    monkeypatch.setattr(linear_fits, "_MIN_PARTITION_ROWS", 16)
    monkeypatch.setattr(linear_fits, "_EXCHANGE_ROWS", 1)
    reference = open_run("reference", {"classifier": {"c": 4, "partitions": first}})
    total = count_calls(Solver, "sweep", reference.train)

    monkeypatch.setattr(DaskExecutor, "count_threads", lambda _: first)
    with pytest.raises(InjectedError):
        count_calls(Solver, "sweep", open_run("run", {"classifier.c": 4}).train, total - first)

    monkeypatch.setattr(DaskExecutor, "count_threads", lambda _: second)
    run = open_run("run", {"classifier.c": 4})
    assert count_calls(Solver, "sweep", run.train) == first
    np.testing.assert_array_equal(
        run.train()["a"].held_out_scores, reference.train()["a"].held_out_scores
    )


def test_em_resumes_after_the_last_completed_round(open_run, tmp_path):
    reference, resumed = open_run("reference", {}), open_run("run", {})
    total = count_calls(Gmm, "compute_statistics", reference.fit_vocabularies)

    with pytest.raises(InjectedError):
        count_calls(
            Gmm, "compute_statistics", open_run("run", {}).fit_vocabularies, fail_after=total - 1
        )

    assert 0 < count_calls(Gmm, "compute_statistics", resumed.fit_vocabularies) < total / 4
    actual, expected = (run.fit_vocabularies()["sift"].gmm for run in (resumed, reference))
    np.testing.assert_array_equal(actual.means, expected.means)
    np.testing.assert_array_equal(actual.variances, expected.variances)
    assert not (tmp_path / "run" / "checkpoints").exists()
