"""The estimators against scikit-learn and scikit-image, on the descriptors of real photographs.

python benchmarks/estimators.py VOC2007/JPEGImages [gmm] [encode] [linear]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from skimage.feature import fisher_vector
from sklearn.datasets import load_digits, make_classification
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC
from timing import print_ratio, time_call, use_one_thread

from dfisher.estimators import DenseSift, FisherTransformer, LinearClassifier, MiniBatchGmm

GAUSSIANS = 256
FLOOR = 0.01


def extract_reduced_sift(photos, pca=None, **grid):
    """Return each photo's SIFT in 64 dimensions, and the PCA."""
    bags = [each.values.astype(np.float32) for each in DenseSift(**grid).transform(photos)]
    pca = pca or PCA(64).fit(np.vstack(bags[:20]))
    return [pca.transform(bag) for bag in bags if len(bag)], pca


def time_gmm(photos):
    """scikit-learn uses its fastest initialisation, and stops at our final likelihood."""
    bags, pca = extract_reduced_sift(photos[:2000:2])
    rng = np.random.default_rng(0)
    train, held_out = (rng.permutation(np.vstack(part)) for part in (bags[:800], bags[800:]))
    # Blank patches are all one point. The likelihood of a spike there reflects only the variance
    # floor, which the two libraries define differently.
    blank = pca.transform(np.zeros((1, 128), np.float32))
    train, held_out = (x[np.abs(x - blank).max(axis=1) > 1] for x in (train, held_out[:25_000]))
    MiniBatchGmm(2).fit(train[:100])  # loads the kernels
    for size in 20_000, 200_000:
        ours, seconds = time_call(MiniBatchGmm(GAUSSIANS, random_state=0).fit, train[:size])
        target, peer_seconds = ours.score(held_out), 0
        peer = GaussianMixture(
            GAUSSIANS,
            covariance_type="diag",
            init_params="k-means++",
            max_iter=5,
            warm_start=True,
            random_state=0,
        )
        for iterations in range(5, 101, 5):  # noqa: B007
            with warnings.catch_warnings(action="ignore"):
                # Each fit ends with an extra E-step, whose time is excluded.
                peer_seconds += time_call(peer.fit, train[:size].astype(float))[1] * 5 / 6
            if (score := peer.score(held_out.astype(float))) >= target or peer.converged_:
                break
        name = f"GaussianMixture, {score:.2f} after {iterations} iterations"
        print_ratio(f"Fit {size:,} descriptors to {target:.2f}", name, peer_seconds, seconds)


def time_encoding(photos):
    bags, pca = extract_reduced_sift(photos[:100])
    ours = MiniBatchGmm(GAUSSIANS, variance_floor=FLOOR, random_state=0).fit(np.vstack(bags[:30]))
    encoder = FisherTransformer.from_gmm(ours)
    peer = GaussianMixture(GAUSSIANS, covariance_type="diag")
    # In float32, as the descriptors are, scikit-image is fastest.
    peer.weights_, peer.means_, peer.covariances_, peer.precisions_cholesky_ = (
        each.astype(np.float32)
        for each in (ours.weights_, ours.means_, ours.covariances_, ours.covariances_**-0.5)
    )
    for subset in bags, extract_reduced_sift(photos[:20], pca, patch=24, step=4)[0]:
        encoder.transform(subset[:1])
        our_seconds = sum(time_call(encoder.transform, [bag])[1] for bag in subset) / len(subset)
        peer_seconds = sum(
            time_call(fisher_vector, bag, peer, improved=True)[1] for bag in subset
        ) / len(subset)
        task = f"Encode an image of {np.mean([len(bag) for bag in subset]):,.0f} descriptors"
        print_ratio(task, "fisher_vector", peer_seconds, our_seconds, "ms")


def time_linear(_):
    """Both have their default settings. Every other row is trained on, and the rest scored."""
    problems = {
        "digits": load_digits(return_X_y=True),
        "2 classes": make_classification(100_000, 30, n_informative=15, random_state=0),
        "10 classes": make_classification(
            40_000, 50, n_informative=25, n_classes=10, n_clusters_per_class=1, random_state=0
        ),
    }
    for name, (features, y) in problems.items():
        x, models = scale(features), (LinearSVC(), LinearClassifier(random_state=0))
        seconds = [min(time_call(m.fit, x[::2], y[::2])[1] for _ in range(2)) for m in models]
        peer, ours = (100 * model.score(x[1::2], y[1::2]) for model in models)
        task = f"Fit {name}, {len(x[::2]):,} × {x.shape[1]} ({ours:.1f}%)"
        print_ratio(task, f"LinearSVC ({peer:.1f}%)", *seconds, "ms")


def main():
    parts = {"gmm": time_gmm, "encode": time_encoding, "linear": time_linear}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of at least 2,000 JPEGs")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with use_one_thread():
        for name in arguments.parts:
            parts[name](sorted(arguments.photos.glob("*.jpg")))


if __name__ == "__main__":
    main()
