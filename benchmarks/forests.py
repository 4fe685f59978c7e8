"""Time PHOW and PHOG against VLFeat, and the forest against scikit-learn's and against the SVM.

python benchmarks/forests.py 101_ObjectCategories RUN

RUN may be that of `dfisher reproduce bosch --jitter 0`, whose word maps are then reused.
"""

import argparse
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import vlfeat
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.metrics.pairwise import additive_chi2_kernel
from timing import print_ratio, time_call, use_one_thread

from dfisher.execution.executor import SerialExecutor
from dfisher.execution.process import limit_threads
from dfisher.features.reading import ChunkReader
from dfisher.learners.histograms.learner import HistogramLearner
from dfisher.learners.histograms.rows import MAX_BATCH_WINDOWS, find_regions
from dfisher.learners.scoring import predict_images
from dfisher.maths.statistics.metrics import compute_class_accuracy
from dfisher.protocols.common import open_run
from dfisher.protocols.splits import SOURCE, draw_split
from dfisher.sources.decoding import decode_image
from dfisher.sources.fetch import read_files
from dfisher.stages.encoding import plan_vectors


def time_descriptors(run):
    """Time from pixels to all four word maps, against VLFeat's SIFT alone."""
    corpus, side = run.list_images()[SOURCE], run.settings.images.max_side
    files = read_files(corpus.manifest.table.take(np.arange(0, len(corpus.manifest), 100)), None)
    images = [decode_image(content, side) for content in files]
    outputs = plan_vectors(run.context, corpus, run.fit_vocabularies())
    channels = {name: (output.descriptor, output.encoder) for name, output in outputs.items()}
    phow, ours = (
        channels["phow_grey"][0],
        partial(ChunkReader(None, side).encode, channels=channels),
    )

    def run_vlfeat():
        for image in images:
            for plane in (
                image.grey,
                *cv2.split(cv2.cvtColor(image.rgb, cv2.COLOR_RGB2HSV_FULL)),
            ):
                for patch in phow.patches:
                    vlfeat.compute_dense_sift(plane, patch, phow.step)

    ours(images)  # This loads the kernels and decodes the colour.
    seconds = (time_call(run_vlfeat)[1] / len(images), time_call(ours, images)[1] / len(images))
    print_ratio("Four word maps, an image", "VLFeat's SIFT alone", *seconds, unit="ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("run")
    arguments = parser.parse_args()
    run = open_run(arguments.run, {}, "bosch", train={SOURCE: arguments.photos})
    run.context.executor = SerialExecutor()
    training_set, test = draw_split(run, train_images=30, test_images=50, repeat=0)
    training_set = training_set.clear_held_out()
    targets = training_set.labels.to_targets(np.flatnonzero(test), training_set.classes)
    time_descriptors(run)

    scratch = replace(run.context, scratch_directory="benchmark")

    def predict_test(classifier):
        return predict_images(scratch, "", classifier, training_set.table, test).scores

    def format_accuracy(scores):
        return f"{100 * np.nanmean(compute_class_accuracy(scores, targets)):.1f}%"

    def fit_classifier(settings):
        context = replace(scratch, settings=run.vary(settings).settings)
        result, seconds = time_call(HistogramLearner().fit, context, training_set)
        return result.classifier, seconds

    def select_rows(mask):
        channels = run.settings.histogram_channels
        return find_regions(run.context, replace(training_set, used=mask), channels)

    def iterate_pyramids(rows):
        levels = run.settings.histograms.levels
        return (batch.build_pyramids(levels) for batch in rows.split_batches(run.store))

    run.store.remove("benchmark")
    learned = {"histograms.classifier": "forest", "forest": {"tests": "learned", "multiply": True}}
    fit_classifier({**learned, "forest.size": 1})  # This loads the kernels, or compiles them.
    run.store.remove("benchmark")
    forest, fitting = fit_classifier(learned)
    for scales in 0, 1:
        scores = predict_test(replace(forest, scales=scales))
        print(f"The forest with histograms.windows = {scales}: {format_accuracy(scores)}")

    training = select_rows(training_set.used)
    x = np.vstack([np.hstack(blocks) for blocks in iterate_pyramids(training)])
    for peer_class in RandomForestClassifier, ExtraTreesClassifier:
        peer, seconds = time_call(
            peer_class(100, max_depth=20, random_state=0).fit, x, training.labels
        )
        scores = np.vstack(
            [peer.predict_proba(np.hstack(b)) for b in iterate_pyramids(select_rows(test))]
        )
        print_ratio(
            "Fitting 100 trees",
            f"{peer_class.__name__} ({format_accuracy(scores)})",
            seconds,
            fitting,
        )

    svm, seconds = fit_classifier({})
    print(f"Fitting the SVM: {seconds:.0f} s")
    half, _ = fit_classifier({**learned, "forest.size": 50})
    half_accuracy = format_accuracy(predict_test(half))
    window_count = min(MAX_BATCH_WINDOWS, len(targets))
    some = iterate_pyramids(select_rows(test).take(np.arange(window_count)))
    blocks = [np.vstack(parts) for parts in zip(*some, strict=True)]
    scorers = [each.load_scorer(scratch.models) for each in (svm, forest, half)]
    # The scorers alternate, so that background load affects all three equally.
    rounds = [
        [time_call(scorer, blocks)[1] / window_count for scorer in scorers] for _ in range(15)
    ]
    by_svm, by_forest, by_half = np.median(rounds, axis=0)
    for name, seconds in ("the forest", by_forest), (f"50 trees ({half_accuracy})", by_half):
        print_ratio(f"Classifying a window, by {name}", "our SVM", by_svm, seconds, "ms")
    _, seconds = time_call(additive_chi2_kernel, x[:2], x)
    print_ratio("The same", "scikit-learn's χ² alone", seconds / 2, by_forest, "ms")
    run.store.remove("benchmark")


if __name__ == "__main__":
    with use_one_thread(), limit_threads():
        main()
