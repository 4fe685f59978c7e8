import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from dfisher.maths.linear import sweep
from dfisher.maths.linear.codes import Packed
from dfisher.maths.linear.products import (
    BATCH,
    Sketcher,
    add_rows,
    compute_products,
    estimate_scores,
)
from dfisher.maths.linear.sgd import RowSums, Solver, Update
from dfisher.maths.statistics.blending import fit_blend_weights
from dfisher.maths.statistics.splits import select_held_out

CODE_TYPES = "1bit", "4bit", "8bit", "float16", "float32"


def make_problem(rows=256, length=200, classes=3):
    """Overlapping classes far from the origin, sorted by class."""
    rng = np.random.default_rng(0)
    labels = np.arange(rows) * classes // rows
    x = 2 + rng.normal(size=(rows, length)) + 0.3 * rng.normal(size=(classes, length))[labels]
    return x.astype("f"), np.where(labels[:, None] == np.arange(classes), 1, -1).astype(np.int8)


def train_and_score(x, targets, partitions=1, **options):
    packed, rng = Packed.from_vectors(x, *x.shape, "float32"), np.random.default_rng(0)
    sums = RowSums.from_vectors(packed, targets.any(axis=1))
    solver = Solver(*Solver.compute_centring(sums), partitions=partitions, **options)
    rows, parts = packed.split(), np.split(rng.permutation(len(x)), partitions)
    iterate = solver.initialise(targets.shape[1])
    duals = [np.zeros(targets[part].shape, "f") for part in parts]

    def iterate_batches(part):
        for indices in np.array_split(rng.permutation(len(part)), -(-len(part) // 32)):
            yield Packed.concatenate([rows[i] for i in part[indices]]), indices

    while iterate.convergence.active.any():
        pairs = zip(parts, duals, strict=True)
        sweeps = [
            solver.sweep(iterate, iterate_batches(part), targets[part], dual)
            for part, dual in pairs
        ]
        iterate = solver.merge(iterate, Update.merge(*(update for update, _ in sweeps)))
        pairs = zip(duals, sweeps, strict=True)
        duals = [solver.update_duals(old, new, iterate.convergence) for old, (_, new) in pairs]
    return solver.extract_weights(iterate).score(packed)


def solve_reference(x, targets, c, loss):
    """liblinear and L-BFGS on the same problem: centred rows, and a constant for the bias."""
    centred = x.astype(float) - x.mean(axis=0)
    spread = (centred**2).sum(axis=1).mean()
    rows = np.column_stack([centred, np.full(len(x), np.sqrt(0.05 * spread))])
    options = {"fit_intercept": False, "tol": 1e-8, "max_iter": 100_000}
    reference = {
        "hinge": LinearSVC(C=c / spread, loss="hinge", **options),
        "logistic": LogisticRegression(alpha=spread / c, **options),
    }[loss]
    return np.column_stack([reference.fit(rows, y).decision_function(rows) for y in targets.T])


def draw_batch(kind, rows, blocks=5):
    """Packed rows with empty blocks and unequal scales, their values, and weights for 3 classes."""
    rng = np.random.default_rng(rows)
    scales = (rng.random((rows, blocks, 1)) < 0.6) * rng.uniform(0.2, 2, (rows, blocks, 1))
    vectors = rng.normal(size=(rows, blocks, 128)) * scales
    packed = Packed.from_vectors(vectors, rows, blocks * 128, kind)
    return packed, packed.unpack(), rng.normal(size=(blocks, 3, 128)).astype("f"), rng


def flatten(weights):
    return weights.transpose(0, 2, 1).reshape(-1, weights.shape[1]).copy()


@given(st.sampled_from(CODE_TYPES), st.sampled_from([1, 2, 33, BATCH]))
def test_scores_on_codes_equal_those_on_unpacked_rows(kind, rows):
    packed, x, weights, rng = draw_batch(kind, rows)
    mask = rng.random((rows, 3)) < 0.5
    scores, _ = compute_products(packed, weights, mask)
    assert_allclose(scores, x @ flatten(weights) * mask, atol=5e-3)


@given(st.sampled_from(CODE_TYPES), st.sampled_from([1, 2, 33, BATCH]))
def test_added_rows_equal_the_centred_product(kind, rows):
    packed, x, weights, rng = draw_batch(kind, rows)
    steps = rng.normal(size=(rows, 3)) * (rng.random((rows, 3)) < 0.3)
    start, centre = flatten(weights), rng.normal(0, 0.1, (5, 128)).astype("f")
    squares, centre_dots = add_rows(weights, packed, steps, centre)
    change, expected = flatten(weights) - start, (x - centre.ravel()).T @ steps
    tolerance = 0.01 if packed.max_level else 1e-5
    assert np.linalg.norm(change - expected) <= tolerance * np.linalg.norm(expected)
    assert_allclose(squares, np.sum(change**2, axis=0), rtol=1e-3)
    assert_allclose(centre_dots, centre.ravel() @ change, atol=1e-3)


@pytest.mark.parametrize("kind", ["1bit", "4bit"])
def test_integer_sums_do_not_overflow_on_identical_extreme_rows(kind):
    packed = Packed.from_vectors(np.ones((BATCH, 128)), BATCH, 128, kind)
    weights, centre = np.zeros((1, 1, 128), "f"), np.zeros((1, 128), "f")
    add_rows(weights, packed, np.ones((BATCH, 1)), centre)
    assert_allclose(weights, BATCH, rtol=0.03)
    for sketcher in None, Sketcher.from_centre(centre, packed):
        scores, _ = compute_products(packed, weights, np.ones((BATCH, 1), bool), sketcher)
        assert_allclose(scores, weights.sum(), rtol=1e-4)


@pytest.mark.parametrize("kind", ["1bit", "4bit", "float16"])
@pytest.mark.parametrize("blocks", [5, 300])
def test_sketches_estimate_the_centred_gram_matrix(kind, blocks):
    packed, x, weights, rng = draw_batch(kind, 40, blocks)
    centre = (x[0] + rng.normal(size=x.shape[1])).astype("f")
    sketcher = Sketcher.from_centre(centre.reshape(-1, 128), packed)
    scores, gram = compute_products(packed, weights, np.ones((40, 3), bool), sketcher)
    expected_scores, expected_gram = x @ flatten(weights), (x - centre) @ (x - centre).T
    assert np.linalg.norm(scores - expected_scores) < 0.01 * np.linalg.norm(expected_scores)
    assert np.linalg.norm(gram - expected_gram) < 0.12 * np.linalg.norm(expected_gram)


@pytest.mark.parametrize("kind", ["1bit", "4bit"])
def test_dense_and_sparse_strips_of_classes_give_the_unpacked_scores(kind):
    """The strips are dense, sparse, and dense but short. Row 0 and class 0 are at their limits."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(40, 5, 128)) * (rng.random((40, 5, 1)) < 0.7)
    weights = rng.normal(size=(5, 90, 128)).astype("f")
    vectors[0] = weights[:, 0] = 1
    packed = Packed.from_vectors(vectors, 40, 640, kind)
    mask = rng.random((40, 90)) < np.repeat([1, 0.2, 0.9], [32, 32, 26])
    sketcher = Sketcher.from_centre(np.zeros((5, 128), "f"), packed)
    scores, _ = compute_products(packed, weights, mask, sketcher)
    expected = packed.unpack() @ flatten(weights)
    assert scores[0, 0] == pytest.approx(640)
    assert np.linalg.norm((scores - expected)[mask]) < 0.03 * np.linalg.norm(expected[mask])


@pytest.mark.parametrize("class_count", [3, 20, 40])
@pytest.mark.parametrize("kind", ["1bit", "4bit", "float16"])
def test_estimated_scores_are_close_to_the_unpacked_scores(kind, class_count):
    rng = np.random.default_rng(0)
    batch = Packed.from_vectors(rng.normal(size=(300, 640)).astype("f"), 300, 640, kind)
    weights = rng.normal(size=(5, class_count, 128)).astype("f")
    expected = batch.unpack() @ weights.swapaxes(0, 1).reshape(class_count, -1).T
    assert np.std(estimate_scores(batch, weights) - expected) < 0.025 * expected.std()


def test_take_selects_rows_in_the_given_order():
    packed, x, *_ = draw_batch("4bit", 9)
    assert_array_equal(packed.take(np.array([7, 0, 7, 3])).unpack(), x[[7, 0, 7, 3]])


@pytest.fixture(params=["direct", "batched"])
def step_method(request, monkeypatch):
    """Small problems step directly, so force the method of large ones."""
    if request.param == "batched":
        monkeypatch.setattr(sweep, "_DIRECT_BYTES", 0)


def test_a_wrong_gram_estimate_still_reaches_the_optimum(monkeypatch):
    """The rows form two tight clusters, and the estimate calls them orthogonal."""
    x, targets = make_problem(rows=64, length=20)
    x += np.random.default_rng(1).choice([-2, 2], (64, 1)).astype("f")

    def compute_diagonal(*arguments):
        scores, gram = compute_products(*arguments)
        return scores, np.diag(gram.diagonal())

    monkeypatch.setattr(sweep, "_DIRECT_BYTES", 0)
    monkeypatch.setattr(sweep, "compute_products", compute_diagonal)
    scores = train_and_score(x, targets, c=4.0, tolerance=1e-7)
    assert np.sqrt(np.mean((scores - solve_reference(x, targets, 4.0, "hinge")) ** 2)) < 0.05


def test_screening_skips_most_pairs_and_keeps_the_optimum(monkeypatch):
    x, targets = make_problem(rows=1024)
    x[:, :3] += 3 * targets
    fractions = []

    def record_fraction(batch, weights, mask, sketcher):
        fractions.append(mask.mean())
        return compute_products(batch, weights, mask, sketcher)

    monkeypatch.setattr(sweep, "_DIRECT_BYTES", 0)
    monkeypatch.setattr(sweep, "compute_products", record_fraction)
    scores = train_and_score(x, targets, c=4.0, tolerance=1e-5)
    assert np.mean(fractions) < 0.5
    assert np.sqrt(np.mean((scores - solve_reference(x, targets, 4.0, "hinge")) ** 2)) < 0.02


@pytest.mark.usefixtures("step_method")
@pytest.mark.parametrize("loss", ["hinge", "logistic"])
@pytest.mark.parametrize(
    ("rule", "partitions", "error"),
    [("dual", 1, 0.005), ("dual", 16, 0.04), ("primal", 1, 0.06), ("primal", 4, 0.08)],
)
def test_every_rule_reaches_the_exact_optimum(loss, rule, partitions, error):
    x, targets = make_problem()
    scores = train_and_score(x, targets, partitions, c=1.0, loss=loss, rule=rule, tolerance=1e-7)
    assert np.sqrt(np.mean((scores - solve_reference(x, targets, 1.0, loss)) ** 2)) < error


@pytest.mark.usefixtures("step_method")
def test_c_is_scale_invariant():
    x, targets = make_problem()
    assert_allclose(
        train_and_score(x * 1024, targets, c=1.0), train_and_score(x, targets, c=1.0), atol=1e-4
    )


@pytest.mark.usefixtures("step_method")
def test_an_ignored_row_does_not_affect_the_solution():
    x, targets = make_problem()
    kept = np.arange(len(x)) % 4 > 0
    scores = train_and_score(x, targets * kept[:, None], c=1.0, tolerance=1e-7)
    assert_allclose(scores[kept], solve_reference(x[kept], targets[kept], 1.0, "hinge"), atol=0.03)


@pytest.mark.usefixtures("step_method")
def test_zero_rows_give_the_majority_label():
    targets = np.where(np.arange(64)[:, None] < [8, 56], 1, -1).astype(np.int8)
    scores = train_and_score(np.zeros((64, 10), "f"), targets, c=100.0, tolerance=1e-6)
    assert_allclose(scores, np.tile([-1, 1], (64, 1)), atol=0.05)


def test_blend_weights_follow_signal_strength_at_any_scale():
    rng = np.random.default_rng(0)
    targets = np.where(rng.integers(5, size=(4000, 1)) == np.arange(5), 1, -1)
    strong, weak, noise = (targets * k + rng.normal(size=targets.shape) for k in (1, 0.5, 0))
    weights = fit_blend_weights([strong, 100 * weak, noise], targets) * [1, 100, 1]
    assert_allclose(weights / weights[0], [1, 0.5, 0], atol=0.08)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 9))
def test_a_fifth_of_each_class_is_held_out_whatever_the_order(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    positives, keys = sparse.csr_array(np.eye(len(sizes))[labels] > 0), np.arange(len(labels)) * 7
    held_out = select_held_out(positives, keys, seed)
    expected = [min(max(round(size / 5), 1), size - 1) for size in sizes]
    assert np.bincount(labels, held_out).tolist() == expected
    order = np.random.default_rng(0).permutation(np.tile(np.arange(len(keys)), 2))  # each one twice
    assert_array_equal(select_held_out(positives[order], keys[order], seed), held_out[order])
