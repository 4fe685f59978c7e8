import json
from dataclasses import replace

import numpy as np
import pytest

from dfisher.comparison import EvaluationScores, Findings, LabelledScores, ValidationScores, compare
from dfisher.errors import DfisherError
from dfisher.maths.statistics.fusion import Fusion
from dfisher.maths.statistics.metrics import compute_average_precision

nan = np.nan


def simulate_scores(separations, *, test=1000, validation=1000, seed=0, **options):
    """Gaussian scores with `separations[source][class]` between class means, on random scales."""
    rng = np.random.default_rng(seed)
    class_count = len(next(iter(separations.values())))
    units = {name: rng.uniform(0.2, 5, (2, class_count)) for name in separations}

    def draw_scores(image_count):
        positive = rng.integers(max(class_count, 4), size=(image_count, 1)) == np.arange(
            class_count
        )
        scores = {
            name: np.float32(
                (positive * np.array(separation) + rng.normal(size=positive.shape)) * units[name][0]
                - units[name][1]
            )
            for name, separation in separations.items()
        }
        return np.where(positive, 1, -1).astype(np.int8), scores

    return EvaluationScores(
        classes=tuple(f"c{index}" for index in range(class_count)),
        covered={name: ~np.isnan(separation) for name, separation in separations.items()},
        held_out=dict.fromkeys(separations, LabelledScores(*draw_scores(200))),
        validation=ValidationScores(*draw_scores(validation)) if validation else None,
        test=LabelledScores(*draw_scores(test)) if test else None,
        **options,
    )


def get_mean_ap(findings, row):
    return findings.rows[row].mAP.value


@pytest.mark.parametrize("validation", [1000, 0])
def test_noise_source_lowers_equal_weight_map_but_not_learned_weight_map(validation):
    findings = compare(
        simulate_scores({"good": [2] * 8, "noise": [0] * 8}, validation=validation)
    ).findings
    assert get_mean_ap(findings, "good+noise") > get_mean_ap(findings, "good") - 0.3
    assert get_mean_ap(findings, "good+noise (equal)") < get_mean_ap(findings, "good") - 10
    assert not findings.worth["noise"].gain.clear
    assert findings.worth["good"].gain.low > 20
    assert findings.verdict.sentence.startswith("good is the best single source;")
    assert "no clear difference" in findings.verdict.sentence
    assert ("cross-fitted" in findings.verdict.sentence) == (not validation)


def test_per_class_weights_approach_the_optimum():
    findings = compare(
        simulate_scores({"a": [2, 2, 0, 1], "b": [0, 2, 2, 2]}, validation=4000)
    ).findings
    np.testing.assert_allclose(list(findings.weights["a"].values()), [100, 50, 0, 33], atol=6)
    assert findings.verdict.best == "a+b"
    assert "fusion helps: a+b reaches" in findings.verdict.sentence


def test_growth_factor_scales_the_source_weight():
    evaluation = simulate_scores({"a": [2, 1], "b": [1, 1]}, test=0)
    scaled = replace(evaluation, validation=replace(evaluation.validation, growth={"a": 2}))
    before, after = (
        np.divide(*compare(each).fusion.get_weights()) for each in (evaluation, scaled)
    )
    np.testing.assert_allclose(after, 2 * before)


def test_redundant_source_gains_weight_when_the_better_source_is_excluded():
    evaluation = simulate_scores({"best": [2] * 4, "blurred": [0] * 4, "weak": [0.5] * 4})
    rng = np.random.default_rng(1)
    for score_set in (evaluation.validation, evaluation.test):
        best = score_set.scores["best"]
        score_set.scores["blurred"] = np.float32(
            best + rng.normal(size=best.shape) * best.std(0) / 3
        )
    fusion = compare(evaluation).fusion
    assert fusion.get_weights()[1].mean() < 0.2
    assert fusion.get_weights(["weak", "blurred"])[0].mean() > 0.8


@pytest.mark.parametrize("validation", [300, 0])
def test_fusion_is_independent_of_test_labels(validation):
    evaluation = simulate_scores({"a": [2, 1], "b": [1, 2]}, validation=validation)
    flipped = replace(evaluation, test=replace(evaluation.test, targets=-evaluation.test.targets))
    untested = replace(evaluation, test=None)
    saved = [compare(each).fusion.to_json() for each in (evaluation, flipped, untested)]
    assert saved[0] == saved[1] == saved[2]


def test_table_matches_the_saved_fusion_after_json_round_trip():
    evaluation = simulate_scores(
        {"a": [2, 2, nan], "b": [1, nan, 1], "c": [1, 1, 1]}, single_label=True
    )
    fusion, findings = compare(evaluation)
    assert Findings.model_validate_json(findings.model_dump_json()) == findings
    loaded = Fusion.from_json(json.loads(json.dumps(fusion.to_json(), allow_nan=False)))
    for name in ("a", "a+b", "a+b+c"):
        fused = loaded.fuse(evaluation.test.scores, name.split("+")[::-1])
        expected = 100 * compute_average_precision(fused, evaluation.test.targets)
        np.testing.assert_allclose(np.array([*findings.rows[name].ap.values()], float), expected)


def test_means_compare_only_shared_classes():
    findings = compare(simulate_scores({"a": [2, 1, nan, nan], "b": [1, nan, 1, nan]})).findings
    a, b = findings.rows["a"], findings.rows["b"]
    assert (findings.shared_classes, findings.uncovered_classes) == (("c0",), ("c3",))
    assert (a.mAP, a.ap["c2"], a.mAP_shared.value) == (None, None, a.ap["c0"])
    assert findings.duels[0].lead.value == pytest.approx(a.ap["c0"] - b.ap["c0"])
    assert findings.worth["b"].only_source_of == ("c2",)
    assert "none has all 3 classes" in findings.verdict.sentence


def test_sources_without_a_common_class_are_not_ranked():
    findings = compare(simulate_scores({"a": [2, nan], "b": [nan, 1]}, validation=0)).findings
    assert "cannot be ranked" in findings.verdict.sentence
    assert findings.worth["a"].gain.value == 0


def test_equal_weights_average_raw_scores_without_standardisation():
    evaluation = simulate_scores({"a": [2, 2], "b": [1, nan]}, standardise=False)
    a, b = evaluation.test.scores.values()
    expected = 100 * compute_average_precision(np.nanmean([a, b], axis=0), evaluation.test.targets)
    fusion, findings = compare(evaluation)
    np.testing.assert_allclose(list(findings.rows["a+b (equal)"].ap.values()), expected)
    assert np.ptp(fusion.fuse(evaluation.test.scores, ["a"]) - a, axis=0).max() < 1e-5  # offsets
    unshifted = compare(replace(evaluation, validation=None)).fusion
    np.testing.assert_array_equal(unshifted.fuse(evaluation.test.scores, ["a"]), a)
    standardised = compare(replace(evaluation, standardise=True)).findings
    assert get_mean_ap(findings, "a+b") == pytest.approx(get_mean_ap(standardised, "a+b"), abs=0.01)


@pytest.mark.parametrize("validation", [300, 0])
def test_standardisation_improves_top_class_accuracy(validation):
    evaluation = simulate_scores({"a": [3] * 6}, validation=validation, single_label=True)
    raw = compare(replace(evaluation, standardise=False)).findings.rows["a"].accuracy.value
    assert raw + 5 < compare(evaluation).findings.rows["a"].accuracy.value
    assert compare(evaluation).findings.rows["a"].accuracy.value > 90


def test_equal_sources_rarely_differ_significantly_and_standard_errors_are_calibrated():
    trials = [
        compare(
            simulate_scores(dict.fromkeys("abc", (1.5, 1.5)), test=300, validation=50, seed=seed)
        )
        for seed in range(40)
    ]
    assert sum(any(duel.lead.clear for duel in t.findings.duels) for t in trials) <= 3
    means = [trial.findings.rows["a"].mAP for trial in trials]
    deviation = np.std([mean.value for mean in means])
    assert np.mean([mean.error for mean in means]) == pytest.approx(deviation, rel=0.3)


def test_repeated_seeds_widen_intervals_without_changing_estimates():
    evaluation = simulate_scores({"a": [2, 2]})
    single_seed = compare(evaluation).findings
    other_seeds = [simulate_scores({"a": [separation] * 2}) for separation in (1.5, 2.5)]
    repeated = compare(evaluation, repeats=other_seeds).findings
    seeds = [get_mean_ap(compare(each).findings, "a") for each in (evaluation, *other_seeds)]
    before, after = single_seed.rows["a"].mAP, repeated.rows["a"].mAP
    assert after.value == before.value
    assert after.error**2 == pytest.approx(before.error**2 + np.var(seeds, ddof=1))
    assert "3 seeds" in repeated.verdict.notes[0]


def test_many_sources_limit_table_rows_and_any_subset_can_be_fused():
    evaluation = simulate_scores({f"s{index}": [index / 3] * 2 for index in range(8)}, test=200)
    fusion, findings = compare(evaluation)
    assert len(findings.rows) == 8 + 8 + 1 + 1
    assert "s1+s2" not in findings.verdict.sentence
    weights = fusion.get_weights(["s0", "s7"])
    assert (weights[1] > 0.8).all()
    np.testing.assert_allclose(weights.sum(axis=0), 1)
    with pytest.raises(DfisherError, match="no source named 'x'"):
        fusion.fuse(evaluation.test.scores, ["x"])


@pytest.mark.parametrize(("separation", "image_count"), [(50, 100), (1, 4), (0, 30)])
@pytest.mark.parametrize("validation", [0, 3, 100])
def test_separable_tiny_and_constant_scores_give_finite_findings(
    separation, image_count, validation
):
    evaluation = simulate_scores(
        {"a": [separation] * 4, "b": [separation] * 4}, test=image_count, validation=validation
    )
    for score_set in filter(
        None, (evaluation.test, evaluation.validation, evaluation.held_out["b"])
    ):
        score_set.scores["b"][:] = 0
    findings = compare(evaluation).findings
    assert get_mean_ap(findings, "a+b") >= get_mean_ap(findings, "b") - 10
    assert separation < 50 or get_mean_ap(findings, "a+b") == 100


def test_test_set_with_no_covered_class_is_rejected():
    with pytest.raises(DfisherError, match="nothing to score"):
        compare(simulate_scores({"a": [nan, nan]}))


def test_cross_fitted_weights_gain_nothing_from_pure_noise():
    evaluation = simulate_scores({name: [0] * 40 for name in "abcd"}, test=200, validation=0)
    findings = compare(evaluation).findings
    assert get_mean_ap(findings, "a+b+c+d") < get_mean_ap(findings, "a+b+c+d (equal)") + 1.5


def test_cross_fitted_row_gains_no_accuracy_from_a_noise_source_in_a_new_domain():
    evaluation = simulate_scores(
        {"good": [3] * 8, "noise": [0] * 8}, validation=0, single_label=True
    )
    scores = evaluation.test.scores["good"]
    scores[:, 0] += 6 * scores[:, 0].std()  # One class attracts nearly all predictions.
    rows = compare(evaluation).findings.rows
    assert rows["good"].accuracy.value < 30
    assert rows["good+noise"].accuracy.value == pytest.approx(rows["good"].accuracy.value, abs=1)


def test_verdict_names_no_best_source_when_the_interval_contains_zero():
    findings = compare(simulate_scores({"a": [1.5] * 4, "b": [1.5] * 4}, test=300)).findings
    [duel] = findings.duels
    assert duel.lead.low < 0 < duel.lead.value
    assert "no clear difference between a and b" in findings.verdict.sentence


def test_verdict_reports_a_significant_loss_from_fusion():
    evaluation = simulate_scores({"a": [2] * 4, "b": [2] * 4})
    evaluation.test.scores["b"][:] = evaluation.test.scores["b"][
        ::-1
    ]  # Noise in the test set only.
    findings = compare(evaluation).findings
    assert findings.rows["a+b"].gain.high < 0
    assert "fusion hurts" in findings.verdict.sentence
