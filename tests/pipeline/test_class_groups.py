"""Blocks of classes that train in one task, because there are fewer threads than blocks."""

import numpy as np
import pixel_vectors
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dfisher
from dfisher.execution.executor import SerialExecutor
from dfisher.learners import linear, linear_fits
from dfisher.maths.linear import sweep


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 9))
def test_groups_are_even_and_occupy_every_thread(count, max_size, thread_count):
    groups = linear_fits.split_evenly(range(count), max_size, thread_count)
    sizes = list(map(len, groups))
    assert [*group for group in groups] == list(range(count))
    assert min(sizes) >= max(max(sizes) - 1, 1)
    assert max(sizes) <= max_size
    assert len(groups) == count or len(groups) % thread_count == 0


@pytest.mark.parametrize(
    ("row_count", "class_count", "thread_count", "expected"),
    [
        (12_000, 18, 256, 1),
        (350_000, 18, 2, 4),
        (350_000, 18, 7, 4),
        (350_000, 18, 12, 12),
        (350_000, 18, 32, 16),
        (3_500_000, 18, 256, 28),
        (40_000, 18, 256, 4),
        (100_000, 200, 32, 4),
        (20_000, 1000, 32, 1),
    ],
)
def test_partitions_multiply_only_for_idle_threads(row_count, class_count, thread_count, expected):
    assert linear_fits.count_partitions(row_count, class_count, thread_count) == expected


@pytest.mark.parametrize(("codes", "partitions"), [("4bit", 1), ("float32", 2)])
def test_weights_are_identical_for_any_number_of_threads(tmp_path, monkeypatch, codes, partitions):
    rng, classes = np.random.default_rng(0), np.arange(300) % 6
    vectors = rng.normal(0, 10, (6, pixel_vectors.LENGTH))[classes]
    vectors += rng.normal(0, 20, vectors.shape)
    source = pixel_vectors.write_source(tmp_path / "images", classes.astype(str), vectors)
    settings = pixel_vectors.build_settings("signal") | {"fisher.codes": codes}
    settings |= {"channels.signal.encoding": "fisher", "vocabulary.gaussians": 4}
    settings |= {"classifier.c": 4, "classifier.partitions": partitions}
    monkeypatch.setattr(linear, "CLASS_BLOCK", 2)
    monkeypatch.setattr(sweep, "_DIRECT_BYTES", 0)
    fit_sizes, run_fit = [], linear_fits._GroupFit.run
    monkeypatch.setattr(
        linear_fits._GroupFit,
        "run",
        lambda fit, *arguments: fit_sizes.append(len(fit.class_counts)) or run_fit(fit, *arguments),
    )

    def train_blocks(thread_count):
        monkeypatch.setattr(SerialExecutor, "count_threads", lambda _: thread_count)
        output_directory = tmp_path / str(thread_count)
        run = dfisher.Run(output_directory, train={"a": source}, preset="paper", settings=settings)
        run.context.executor = SerialExecutor()
        return list(map(run.context.models.read, run.train()["a"].model.pieces))

    np.testing.assert_equal(train_blocks(1), train_blocks(6))
    assert fit_sizes == [3, 1, 1, 1]


def test_c_is_chosen_on_the_images_of_one_block_of_classes(tmp_path, monkeypatch):
    classes = (np.arange(60) % 6).astype(str)
    vectors = np.random.default_rng(0).normal(0, 20, (60, pixel_vectors.LENGTH))
    source = pixel_vectors.write_source(tmp_path / "images", classes, vectors)
    settings = pixel_vectors.build_settings("signal")
    run = dfisher.Run(tmp_path / "run", train={"a": source}, settings=settings, preset="paper")
    run.context.executor = SerialExecutor()
    monkeypatch.setattr(linear, "CLASS_BLOCK", 2)
    subset = linear._subsample(run.train()["a"].examples, seed=0)
    assert subset.labels.take(subset.rows).counts.tolist() == [10, 10]
    assert (len(subset.rows), subset.held_out.sum()) == (20, 4)
