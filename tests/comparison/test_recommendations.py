"""Recommendations, curation and decisions, on sources whose vectors and faults are known."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pixel_vectors
import pytest
from click.testing import CliRunner
from runs import ParsedPage
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge

import dfisher
from dfisher.cli import main
from dfisher.comparison.findings import Difference
from dfisher.comparison.recommendations import evaluator
from dfisher.comparison.recommendations.domains import count_shifted_images
from dfisher.comparison.recommendations.sources import choose_action, estimate_images_needed
from dfisher.execution.executor import SerialExecutor
from dfisher.learners import ridge
from dfisher.maths.linear.ridge import normalise_rows
from dfisher.maths.statistics.metrics import compute_class_accuracy, resample_smooth_accuracy

CLASSES = np.array(["ant", "bee", "cat", "dog"])
SETTINGS = pixel_vectors.build_settings("pixels") | {
    "audit": {"leaks": "remove", "duplicates": True},
    "study": {"curves": False, "equal_size": False},
    "classifier.c": 1,
}


class Corpus:
    """Gaussian classes. In the other domain, each class lies where the target has the next."""

    def __init__(self, root):
        self.root, self.rng, self.written = root, np.random.default_rng(0), {}
        *self.means, self.shift = self.rng.normal(size=(5, pixel_vectors.LENGTH))

    def draw(self, count, other_domain=False):
        classes = np.arange(count) % 4
        centres = (
            0.6 * np.array(self.means)[(classes + other_domain) % 4] + other_domain * self.shift
        )
        return classes, (15 * (centres + self.rng.normal(size=centres.shape))).round()

    def write(self, name, classes, vectors):
        self.written[name] = classes, vectors
        pixel_vectors.write_source(self.root / name, CLASSES[classes], vectors)

    def open_run(self, sources, settings=(), out=None, **arguments):
        train = {name: self.root / name for name in sources.split()}
        arguments = {"baseline": "base", "test": self.root / "test"} | arguments
        run = dfisher.Run(
            out or self.root / "run",
            train=train,
            preset="paper",
            settings=SETTINGS,
            progress=False,
            **arguments,
        ).vary(dict(settings))
        run.context.executor = SerialExecutor()
        return run


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("recommendations"))
    for name, count in {"base": 12, "val": 80, "test": 240, "good": 120}.items():
        corpus.write(name, *corpus.draw(count))
    classes, vectors = corpus.draw(160)
    corpus.write(
        "noisy", (classes + (np.arange(160) < 64) * (1 + np.arange(160) // 4 % 3)) % 4, vectors
    )
    classes, vectors = corpus.draw(120)
    corpus.write("junk", corpus.rng.permutation(classes), vectors)
    corpus.write("far", *corpus.draw(120, other_domain=True))
    corpus.write(
        "mixed", *map(np.concatenate, zip(corpus.draw(60), corpus.draw(60, True), strict=True))
    )
    classes, vectors = corpus.draw(80)
    corpus.write("partial", classes[classes < 2], vectors[classes < 2])
    corpus.write("copies", *(np.concatenate([each] * 3) for each in corpus.written["base"]))
    leaked = (each[:8] for each in corpus.written["test"])
    corpus.write("leaky", *map(np.concatenate, zip(leaked, corpus.draw(100), strict=True)))
    return corpus


@pytest.fixture(scope="module")
def outcome(corpus):
    """What one run of every source gives, read before another test reuses its directory."""
    results = corpus.open_run("base good noisy junk far mixed partial copies leaky").evaluate()
    files = {
        name: (corpus.root / "run" / name).read_text()
        for name in ("report.html", "recommendations.csv")
    }
    return results, results.recommendations, dfisher.curate(results), files


def get_indices(frame, source):
    return sorted(
        int(path.rpartition("/")[2][:-4]) for path in frame["path"][frame["source"] == source]
    )


@pytest.mark.parametrize(
    ("source", "recommendation", "reason"),
    [
        ("good", "add", ""),
        ("noisy", "add after cleaning", "wrong labels"),
        ("junk", "leave out", "wrong labels"),
        ("far", "leave out", "wrong labels, another domain"),
        ("copies", "leave out", "nothing new"),
        ("leaky", "add after cleaning", "leaks"),
    ],
)
def test_each_fault_gets_its_recommendation_and_reason(outcome, source, recommendation, reason):
    assert outcome[1].loc[source, ["recommendation", "reason"]].tolist() == [recommendation, reason]


def test_source_with_some_classes_is_not_taken_for_another_domain(outcome):
    assert outcome[1].loc["partial", "reason"] == "missing classes"


def measure_accuracy(scores, truth):
    logits = scores / evaluator.TEMPERATURE / np.sqrt(scores.var(axis=1).mean())
    return 100 * softmax(logits, axis=1)[np.arange(len(truth)), truth].mean()


def read_union(corpus, names):
    classes, vectors = map(np.concatenate, zip(*map(corpus.written.get, names), strict=True))
    truth, test = corpus.written["test"]
    return normalise_rows([vectors]), classes, normalise_rows([test]), truth


def measure_ridge(corpus, *names, removes_prior=True):
    vectors, classes, test, truth = read_union(corpus, names)
    model = Ridge(evaluator.PENALTY * vectors.var(axis=0).sum())
    scores = model.fit(vectors, 2 * np.eye(4)[classes] - 1).predict(test)
    return measure_accuracy(scores - removes_prior * 2 * np.bincount(classes) / len(classes), truth)


def measure_softmax(corpus, *names):
    vectors, classes, test, truth = read_union(corpus, names)
    mean, scale = vectors.mean(axis=0), vectors.var(axis=0).sum() ** 0.5
    vectors, test = (np.c_[(each - mean) / scale, np.ones(len(each))] for each in (vectors, test))
    model = LogisticRegression(alpha=evaluator.SOFTMAX_PENALTY, fit_intercept=False, tol=1e-8)
    return measure_accuracy(model.fit(vectors, classes).decision_function(test), truth)


def test_gain_is_that_of_one_softmax_regression_on_the_union(corpus, outcome):
    for name in "good", "junk", "partial":
        row = outcome[1].loc[name]
        expected = measure_softmax(corpus, "base", name) - measure_softmax(corpus, "base")
        assert row["gain"] == pytest.approx(expected, abs=0.2)
        assert row["gain_low"] < row["gain"] < row["gain_high"]


def test_larger_unions_are_judged_by_a_ridge_with_its_prior(corpus, monkeypatch, tmp_path):
    monkeypatch.setattr(evaluator, "_MAX_SOFTMAX_SCORES", 0)
    gains = corpus.open_run("base partial", out=tmp_path).evaluate().recommendations["gain"]
    measure = partial(measure_ridge, corpus, "base", removes_prior=False)
    assert gains["partial"] == pytest.approx(measure("partial") - measure(), abs=0.05)


def test_fisher_vectors_are_charged_for_wrong_labels(corpus, monkeypatch, tmp_path):
    monkeypatch.setattr(evaluator, "_has_fisher_vectors", lambda settings: True)
    results = corpus.open_run("base noisy", {"study.labels": True}, out=tmp_path).evaluate()
    suspect_count = np.count_nonzero(results.suspect_labels["source"] == "noisy")
    assert suspect_count == pytest.approx(64, abs=16)
    accuracy = measure_ridge(corpus, "base", "noisy")
    loss = 0.75 * suspect_count / (12 + 160) * (accuracy - 25)
    expected = accuracy - loss - measure_ridge(corpus, "base")
    assert results.recommendations.loc["noisy", "gain"] == pytest.approx(expected, abs=0.05)


def test_suspects_of_classes_that_the_target_lacks_are_no_reason(corpus, tmp_path):
    classes, vectors = corpus.draw(320)
    labels = np.where(np.arange(320) < 160, CLASSES[classes], "eel")
    vectors[200:] = corpus.draw(480, other_domain=True)[1][::4]  # The first 40 eels are not eels.
    pixel_vectors.write_source(corpus.root / "extra", labels, vectors)
    results = corpus.open_run("base extra", {"study.labels": True}, out=tmp_path).evaluate()
    assert np.count_nonzero(results.suspect_labels["label"] == "eel") > 16
    assert results.recommendations.loc["extra", "reason"] == ""


def test_verdict_names_the_best_set_and_the_features(outcome):
    results, frame, _, files = outcome
    best = set(frame.index[frame["in_best_set"]])
    assert best & {"good", "leaky"}
    assert not best & {"junk", "far", "copies"}
    assert all(name in results.verdict for name in [*best, "pooled features of pixels"])
    assert "add after cleaning" in ParsedPage(files["report.html"]).text
    assert files["recommendations.csv"].startswith("source,gain,gain_low,gain_high,recommendation,")


def test_curated_list_is_chosen_image_by_image(outcome):
    kept, dropped = outcome[2].images, outcome[2].dropped
    assert len(kept) + len(dropped) == 12 + 120 * 4 + 160 + 40 + 36 + 108
    assert not {"junk", "far", "copies"} & {*kept["source"]}
    assert len(get_indices(kept, "good")) > 110
    noisy, mixed = (np.array(get_indices(kept, name)) for name in ("noisy", "mixed"))
    assert (noisy < 64).sum() < 16 < 60 < (noisy >= 64).sum()
    assert (mixed >= 60).sum() < 6 < 40 < (mixed < 60).sum()
    assert get_indices(dropped[dropped["reason"] == "leak"], "leaky") == list(range(8))
    assert dropped["reason"][dropped["source"] == "copies"].mode()[0] == "redundant copy"


@pytest.mark.slow
def test_curated_list_ignores_test_labels(corpus, tmp_path):
    classes, vectors = corpus.written["test"]
    pixel_vectors.write_source(tmp_path / "test", CLASSES[(classes + 3) % 4], vectors)
    runs = (
        corpus.open_run("base good far", test=root / "test") for root in (corpus.root, tmp_path)
    )
    first, second = ((r := run.evaluate(), r.recommendations, dfisher.curate(r)) for run in runs)
    assert first[1].loc["far", "gain"] < 0 < second[1].loc["far", "gain"]
    pd.testing.assert_frame_equal(first[2].images, second[2].images)


@pytest.mark.parametrize("measured_on", [pytest.param("val", marks=pytest.mark.slow), "baseline"])
def test_verdict_needs_no_test_set(corpus, measured_on):
    if measured_on == "val":
        run = corpus.open_run("base good junk copies", test=None, val=corpus.root / "val")
    else:  # Copies of a fold's images must leave with it, or they would appear to help.
        shutil.copytree(corpus.root / "val", corpus.root / "own", dirs_exist_ok=True)
        corpus.write("own_copies", *(np.concatenate([each] * 2) for each in corpus.written["val"]))
        run = corpus.open_run("own good junk own_copies", test=None, baseline="own")
    found = run.evaluate().summary.recommendations
    assert (found.measured_on, found.image_count) == (measured_on, 80)
    good, copies, junk = found.sources.values()
    assert (good.reasons, copies.reasons[-1]) == ((), "nothing new")
    assert junk.gain.high < 0 < good.gain.value
    assert copies.gain.value < 1


@pytest.mark.slow
def test_without_a_baseline_each_source_is_judged_against_the_others(corpus):
    results = corpus.open_run("base good junk", baseline=None).evaluate()
    assert results.recommendations["recommendation"][["good", "junk"]].tolist() == [
        "add",
        "leave out",
    ]
    best = results.summary.recommendations.best_set
    assert "good" in best.sources
    assert "junk" not in best.sources
    assert best.gain.low > 0


def test_best_set_and_curated_list_both_omit_another_domain_that_barely_helps(corpus):
    classes, vectors = corpus.written["val"]
    corpus.write("shifted", classes[:24], (vectors[:24] + 60 * corpus.shift).round())
    results = corpus.open_run("good shifted", baseline=None).evaluate()
    shifted = results.summary.recommendations.sources["shifted"]
    assert shifted.reasons == ("another domain",)
    assert 0 < shifted.gain.value < shifted.gain.error
    assert results.summary.recommendations.best_set.sources == ("good",)
    assert set(dfisher.curate(results).images["source"]) == {"good"}
    assert "omits all of shifted" in results.summary.curation.describe()


@pytest.mark.slow
def test_multi_label_gain_is_in_map_and_the_list_keeps_every_label(corpus, tmp_path):
    for name in "base", "good", "junk", "test":
        files = sorted((corpus.root / name).glob("*/*.png"))
        rows = [(file, file.parent.name, "") for file in files]
        rows += [(file, "insect", "") for file, label, _ in rows if label in ("ant", "bee")]
        rows.append((files[-1], "insect", "ignore"))
        pd.DataFrame(rows, columns=["path", "label", "state"]).to_csv(corpus.root / f"m-{name}.csv")
    train = {f"train.{name}": corpus.root / f"m-{name}.csv" for name in ("base", "good", "junk")}
    results = corpus.open_run(
        "base", train | {"baseline": "base"}, baseline=None, test=corpus.root / "m-test.csv"
    ).evaluate()
    found = results.summary.recommendations
    assert found.metric == "mAP"
    assert found.sources["junk"].gain.high < 0 < found.sources["good"].gain.low
    kept = dfisher.curate(results).images
    assert {*kept["state"]} == {"", "ignore"}
    assert {*kept["path"][kept["label"] == "ant"]} < {*kept["path"][kept["label"] == "insect"]}


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["_MAX_GRAM_CELLS", "_MAX_MOMENT_LENGTH"])
def test_solvers_of_large_runs_give_the_same_advice(corpus, monkeypatch, tmp_path, limit):
    for name in "_MAX_GRAM_CELLS", limit:
        monkeypatch.setattr(ridge, name, 0)
    results = corpus.open_run("base good junk far", out=tmp_path).evaluate()
    advice = results.recommendations["recommendation"].to_dict()
    assert advice == {"good": "add", "junk": "leave out", "far": "leave out"}
    assert "another domain" in results.recommendations.loc["far", "reason"]
    assert {*dfisher.curate(results).images["source"]} == {"base", "good"}


@pytest.mark.slow
def test_large_run_of_long_vectors_is_judged_on_a_sample_and_curated_whole(
    corpus, monkeypatch, tmp_path
):
    for name in "_MAX_GRAM_CELLS", "_MAX_MOMENT_LENGTH":
        monkeypatch.setattr(ridge, name, 0)
    monkeypatch.setattr(ridge.streaming, "_MIN_SAMPLED_IMAGES", 12)
    corpus.write("large", *corpus.draw(512))
    results = corpus.open_run("base large", {"audit.leaks": "off"}, out=tmp_path).evaluate()
    found = results.summary.recommendations
    assert found.sampled_fraction == (12 + 256) / (12 + 512)
    assert "51% of the images" in found.describe_method()
    assert found.sources["large"].recommendation == "add"
    assert len(dfisher.curate(results).images) > 480


def test_images_of_no_class_stay_if_the_target_has_such_images(corpus, tmp_path):
    manifests = {name: tmp_path / f"{name}.csv" for name in ("base", "good", "test")}
    for name, path in manifests.items():
        files = sorted((corpus.root / name).glob("*/*.png"))
        labels = ["ant" * (file.parent.name == "ant") for file in files]
        pd.DataFrame({"path": files, "label": labels}).to_csv(path, index=False)
    settings = {"train": {name: manifests[name] for name in ("base", "good")}}
    settings |= {"audit": {"leaks": "off", "duplicates": False}, "study.labels": False}
    run = corpus.open_run("base good", settings, out=tmp_path / "run", test=manifests["test"])
    assert run.evaluate().summary.recommendations.metric == "mAP"
    labels = dfisher.curate(run.evaluate()).images["label"]
    assert labels.value_counts().to_dict() == {"": 99, "ant": 33}


def test_curate_command_writes_a_manifest_and_the_reasons(corpus, tmp_path):
    expected = dfisher.curate(corpus.open_run("base good junk").evaluate())
    arguments = ["curate", str(corpus.root / "run"), "--out"]
    result = CliRunner().invoke(main, [*arguments, str(tmp_path / "list.csv")])
    assert f"Images kept: {len(expected.images)}" in result.output
    assert pd.read_csv(tmp_path / "list.csv").columns.tolist() == ["path", "label", "source"]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "list-dropped.csv"), expected.dropped)
    run = corpus.open_run("base", {"train.list": tmp_path / "list.csv"}, baseline=None)
    assert run.list_images()["list"].labels.counts.sum() == len(expected.images)
    refused = CliRunner().invoke(main, [*arguments, str(tmp_path / "list.parquet")])
    assert (refused.exit_code, "list.csv" in refused.output) == (1, True)


def test_decisions_override_the_detectors_and_encode_nothing(corpus):
    corpus.open_run("base good leaky").evaluate()
    stored = {file: file.stat().st_mtime_ns for file in (corpus.root / "run/vectors").rglob("*")}
    (corpus.root / "decisions.csv").write_text(
        "Image;Decision;Label;Note\n"
        "good/ant/0.png;drop;;blurred\n"
        f"{corpus.root}/good/bee/1.png; Relabel ;DOG;\n"
        "good/cat/2.png;;cat;not reviewed\n"
        "leaky\\ant\\0.png;keep;;\n"
        "test/dog/99.png;drop;;\n",
        "utf-8-sig",
    )
    run = corpus.open_run("base good leaky", decisions=corpus.root / "decisions.csv")
    results, curation = run.evaluate(), dfisher.curate(corpus.root / "run")
    assert {file: file.stat().st_mtime_ns for file in stored} == stored
    assert run.train()["good"].examples.labels.counts.tolist() == [29, 29, 30, 31]
    assert results.findings.test_images == results.summary.recommendations.image_count == 239
    assert results.leaks["action"].value_counts().to_dict() == {"left out": 7, "kept": 1}
    assert not results.suspect_labels["image"].str.endswith("good/bee/1.png").any()
    labels = curation.images.set_index("path")["label"]
    assert labels[f"{corpus.root}/good/bee/1.png"] == "dog"
    assert labels[f"{corpus.root}/leaky/ant/0.png"] == "ant"
    assert get_indices(curation.dropped[curation.dropped["reason"] == "decision"], "good") == [0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,label\ngood/ant/0.png,ant", "needs one each of image and decision"),
        ("image,decision\ngood/ant/0.png,delete", "decision 'delete'"),
        ("image,decision\ngood/ant/1.png,drop", "'good/ant/1.png', which is not in any source"),
        ("image,decision,source\ngood/ant/0.png,drop,base", "which is not in base"),
        ("image,decision\ngood/ant/0.png,relabel", "without a class"),
        ("image,decision,label\ngood/ant/0.png,relabel,dogs", "Did you mean 'dog'"),
        ("image,decision\ngood/ant/0.png,keep\n./good/ant/0.png,drop", "both keep and drop"),
    ],
)
def test_bad_decisions_are_refused_before_encoding(corpus, content, message):
    (corpus.root / "bad.csv").write_text(content)
    with pytest.raises(dfisher.DfisherError, match=message):
        corpus.open_run("base good", decisions=corpus.root / "bad.csv").sample()


@pytest.mark.parametrize(
    ("baseline", "message"),
    [("base+goood", "'goood', which is not"), ("good+base", "every training source")],
)
def test_bad_baseline_is_refused(corpus, baseline, message):
    with pytest.raises(dfisher.DfisherError, match=message):
        corpus.open_run("base good", baseline=baseline)


def build_difference(value, error=1.0):
    return Difference(
        value=value, low=value - 2 * error, high=value + 2 * error, error=error, classes=2
    )


@pytest.mark.parametrize(
    ("gain", "cleaned_gain", "reasons", "expected"),
    [
        (5, 6, (), "add"),
        (5, 9, (), "add after cleaning"),
        (-5, 3, (), "add after cleaning"),
        (1, 1, (), "no clear effect"),
        (9, 0, ("leaks",), "no clear effect"),
        (-5, 0, (), "leave out"),
    ],
)
def test_action_follows_from_the_intervals(gain, cleaned_gain, reasons, expected):
    differences = map(build_difference, (gain, cleaned_gain, cleaned_gain - gain))
    assert choose_action(*differences, reasons) == expected


def test_images_needed_follow_the_inverse_square_of_the_gain():
    # With 50 + 1,200 images, the standard error falls from 3.57 to 0.714, which is 2 / 2.8.
    assert estimate_images_needed(build_difference(-2, 3.57), 50) == 1200
    assert estimate_images_needed(build_difference(0, 1.785), 50) == 1200


def test_smooth_accuracy_tends_to_accuracy_and_ranks_perfect_models():
    rng, counts = np.random.default_rng(0), np.ones((60, 1), np.uint8)
    targets = (2 * np.eye(3)[np.arange(60) % 3] - 1).astype(np.int8)
    noise = rng.uniform(-1, 1, targets.shape)
    sharp = resample_smooth_accuracy(targets + 2 * noise, targets, counts, 1e-6)[:, 0]
    np.testing.assert_allclose(sharp, compute_class_accuracy(targets + 2 * noise, targets))
    narrow, wide = (
        resample_smooth_accuracy(targets + k * noise, targets, counts, 0.4) for k in (0.9, 0.3)
    )
    assert (narrow < wide).all()


@pytest.mark.parametrize(
    ("shifts", "expected"), [((0, 0), 0), ((1, 1), 0), ((0, 6), 500), ((6, 6), 1000)]
)
def test_shifted_images_are_counted_only_when_far_from_the_target(shifts, expected):
    scores, target = np.random.default_rng(0).normal(size=(2, 1000))
    assert count_shifted_images(scores - np.repeat(shifts, 500), target) == pytest.approx(
        expected, abs=60
    )
