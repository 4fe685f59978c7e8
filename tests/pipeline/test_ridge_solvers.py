"""The three ridge solvers, on a real table."""

from dataclasses import replace
from itertools import product

import numpy as np
import pixel_vectors
import pytest
from sklearn.linear_model import Ridge

import dfisher
from dfisher.learners import ridge
from dfisher.learners.ridge import (
    LabelledRows,
    RidgeProblem,
    gram,
    moments,
    open_ridge_solver,
    streaming,
)
from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.ridge import normalise_rows
from dfisher.sources.labels import Labels

SIZES = {"a": 300, "b": 30, "test": 30}  # `a` has two chunks
SOLVERS = gram.GramSolver, moments.MomentSolver, ridge.StreamingSolver


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, client):
    """A context, a table in which each row of `b` duplicates one of `a`, and the vectors."""
    root, rng = tmp_path_factory.mktemp("ridge"), np.random.default_rng(0)
    means, vectors = rng.normal(size=(2, 3, pixel_vectors.LENGTH)), {}
    for name, size in SIZES.items():
        classes = np.arange(size) % 3
        values = (20 * (means[:, classes] + rng.normal(size=(2, size, means.shape[2])))).round()
        pixel_vectors.write_source(root / name, classes.astype(str), *values)
        vectors[name] = normalise_rows(values)
    run = dfisher.Run(
        root / "run",
        train={"a": root / "a", "b": root / "b"},
        test=root / "test",
        preset="paper",
        settings=pixel_vectors.build_settings("first", "second"),
        client=client,
        progress=False,
    )
    table = run._build_table()
    paths = (path.removesuffix(".png").split("/") for path in table.listing["image"].to_pylist())
    vectors = np.array([vectors[source][int(index)] for *_, source, _, index in paths])
    groups = np.r_[:300, 0:300:10, 330:360]
    return run.context, replace(table, duplicate_groups=groups), vectors


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    monkeypatch.setattr(gram, "_TILE_ROWS", 200)
    monkeypatch.setattr(moments, "_TASK_ROWS", 70)


def build_problem(table):
    """Rows are out of order, and the scored ones are trained on, unseen, or of the test set."""
    parts = [LabelledRows(rows, table.labels.take(rows)) for rows in (np.r_[300:330], np.r_[5:300])]
    return RidgeProblem(tuple(parts), np.r_[359:329:-1, 1, 305, 10, 299, 77], penalty=2.0)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_closed_forms_equal_a_refit_without_each_duplicate_group(corpus, solver):
    context, table, vectors = corpus
    groupings = [table.duplicate_groups, np.arange(len(table)) % 9]
    problem, rows = build_problem(table), np.r_[5:330]
    model = Ridge(problem.penalty * vectors[rows].var(axis=0).sum())
    expected = []
    for groups, row in product(groupings, problem.scored_rows):
        rest = rows[groups[rows] != groups[row]] if row in rows else rows
        model.fit(vectors[rest], table.labels.to_targets(rest, table.labels.classes))
        expected.append(model.predict(vectors[[row]])[0])
    problems = [problem, problem._replace(groupings=groupings)]
    once, repeated = solver(context, table, ("first", "second")).solve("", problems)
    np.testing.assert_allclose(once, expected[: len(once)], atol=3e-3)
    np.testing.assert_allclose(repeated, expected, atol=3e-3)


def test_streaming_solver_generalises_and_does_not_score_by_memorised_labels(corpus):
    context, table, _ = corpus
    solver, problem = SOLVERS[2](context, table, ("first", "second")), build_problem(table)
    rows = np.r_[300:330]
    shuffled = table.labels.take(np.random.default_rng(0).permutation(rows))
    memorised = RidgeProblem((LabelledRows(rows, shuffled),), rows, penalty=0.01)
    scores, left_out = solver.solve("", [problem, memorised])
    assert (scores.argmax(axis=1) == table.labels.take(problem.scored_rows).states.indices).all()
    assert (left_out.argmax(axis=1) == shuffled.states.indices).mean() < 0.6


@pytest.mark.parametrize("max_stratified_rows", [0, 1000])
def test_streaming_solver_scores_seen_and_unseen_rows_by_the_same_two_fits(
    corpus, monkeypatch, max_stratified_rows
):
    monkeypatch.setattr(streaming, "_MAX_STRATIFIED_ROWS", max_stratified_rows)
    context, table, _ = corpus
    problem, groups = build_problem(table)._replace(scored_rows=np.r_[:360]), table.duplicate_groups
    fits = list(SOLVERS[2](context, table, ("first",))._plan_fits(0, problem))
    np.testing.assert_array_equal(fits[0].is_scored, ~fits[1].is_scored)
    for _, training, is_scored in fits:
        unrelated_rows = [row for row in range(5, 330) if groups[row] not in groups[is_scored]]
        assert sorted(training.rows) == unrelated_rows


def test_streaming_solver_leaves_a_few_scored_rows_out_of_a_single_fit(corpus):
    context, table, _ = corpus
    problem = build_problem(table)._replace(scored_rows=np.r_[300:330])
    [fit] = SOLVERS[2](context, table, ("first",))._plan_fits(0, problem)
    assert fit.is_scored.all()
    assert sorted(fit.training.rows) == [row for row in range(5, 300) if row % 10]


def test_streaming_solver_keeps_folds_if_the_few_scored_rows_are_all_of_a_class(corpus):
    context, table, _ = corpus
    labels = Labels.from_entries(300, ["target"], np.r_[:20], np.zeros(20, int))
    problem = RidgeProblem((LabelledRows(np.r_[:300], labels),), np.r_[:20])
    fits = SOLVERS[2](context, table, ("first",))._plan_fits(0, problem)
    assert [fit.training.labels.counts[0] for fit in fits] == [10, 10]


def test_streaming_solver_ranks_by_a_probability_that_is_never_over_a_half(corpus):
    """A third of class 0 is positive, as a third of the images like the target's may be its own."""
    context, table, _ = corpus
    rows, classes = np.r_[:300], table.labels.states.indices
    positives = np.flatnonzero(classes[rows] == 0)[::3]
    labels = Labels.from_entries(300, ["target"], positives, np.zeros_like(positives))
    problem = RidgeProblem((LabelledRows(rows, labels),), np.r_[330:360], penalty=3)
    scores = SOLVERS[2](context, table, ("first", "second")).solve("", [problem])[0][:, 0]
    assert scores[classes[330:] == 0].min() > scores[classes[330:] != 0].max()


def test_truncated_vectors_keep_their_first_blocks():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(6, 5, BLOCK)) * (rng.random((6, 5, 1)) < 0.6)
    packed = Packed.from_vectors(vectors, 6, 5 * BLOCK, "4bit")
    np.testing.assert_array_equal(packed.truncate(3).unpack(), packed.unpack()[:, : 3 * BLOCK])


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, SOLVERS[0]),
        ({"_MAX_GRAM_CELLS": 1000}, SOLVERS[1]),
        ({"_MAX_MOMENT_LENGTH": 128}, SOLVERS[0]),
        ({"_MAX_MOMENT_LENGTH": 128, "_MAX_GRAM_PRODUCTS": 10**6}, SOLVERS[2]),
    ],
)
def test_solver_follows_from_the_size_of_the_table(corpus, monkeypatch, limits, expected):
    for name, value in limits.items():
        monkeypatch.setattr(ridge, name, value)
    assert type(open_ridge_solver(*corpus[:2])) is expected
