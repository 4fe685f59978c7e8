"""The sizes of the fits that a dry run estimates."""

import stripes

import dfisher
from dfisher.learners.linear import LinearLearner


def test_only_saved_fits_are_partitioned_for_the_threads(tmp_path, monkeypatch):
    thread_counts, estimate_cost = set(), LinearLearner.estimate_cost

    def record_size(learner, settings, size):
        if size.is_timed:  # Temporary fits have a fixed C.
            thread_counts.add((learner.c, size.thread_count))
        return estimate_cost(learner, settings, size)

    monkeypatch.setattr(LinearLearner, "estimate_cost", record_size)
    train = {"a": stripes.draw_source(tmp_path / "a", 8, seed=0)}
    settings = stripes.SETTINGS | {"classifier": {"c": None}}
    dfisher.Run(tmp_path / "run", train=train, preset="paper", settings=settings, workers=2).plan()
    assert thread_counts == {(None, 2), (1, 1)}
