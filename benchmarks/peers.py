"""Time dfisher beside VLFeat and scikit-learn, and print the ratios.

    VLFEAT_LIB=.../libvl.so python benchmarks/peers.py VOC2007 RUN [encode gmm sgd]

RUN is a run of the paper preset on VOC 2007, which is made first if it is not there.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
import sklearn
import vlfeat
from exact import compute_exact_scores, compute_map, open_paper_run, read_targets, read_vectors
from sklearn.linear_model import SGDClassifier
from sklearn.mixture import GaussianMixture
from timing import print_ratio, time_call, use_one_thread

from dfisher.execution import worker_cache
from dfisher.features.reading import concatenate_descriptors
from dfisher.learners.partitions import Partition
from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.fisher.em import StepwiseEm
from dfisher.maths.fisher.mixture import Gmm
from dfisher.maths.linear.codes import Packed
from dfisher.maths.linear.sgd import Solver
from dfisher.sources.decoding import decode_image
from dfisher.storage.store import Store

ENCODED_IMAGES, GMM_POINTS = 200, 200_000


def list_test_images(run, count):
    return run.list_images()["test"].manifest.table["url"][:count].to_pylist()


def build_vlfeat_encoder(model):
    """Return a JPEG-to-vector function with the decoder, scales, PCA and mixture of ``model``."""
    (sift, encoder), pca = model.channels["sift"], model.vocabularies["sift"].projection
    gmm, pyramid = encoder.fisher.gmm, encoder.fisher.pyramid
    mixture = [each.astype(np.float32) for each in (gmm.weights, gmm.means, gmm.variances)]
    axes, shift = (512 * pca.axes).astype("f", order="C"), (pca.mean @ pca.axes).astype("f")

    def encode(jpeg):
        points, cells = [], []
        for copy in sift.iterate_scales(simplejpeg.decode_jpeg(jpeg, "GRAY")[..., 0]):
            values, centres = vlfeat.compute_dense_sift(copy, sift.patch, sift.step)
            points.append(values @ axes - shift)
            cells.append(pyramid.assign_cells(centres / copy.shape[::-1]))
        x, inside = np.concatenate(points), pyramid.members[:, np.concatenate(cells)]
        return [vlfeat.compute_fisher_vector(x[region], *mixture) for region in inside]

    return encode


def time_encoding(model, files):
    """The encoders alternate, image by image, so that background load affects both equally."""
    theirs = build_vlfeat_encoder(model)

    def encode_jpeg(jpeg):
        return model.reader.encode([decode_image(jpeg)], model.channels)

    encode_jpeg(Path(files[0]).read_bytes())
    jpegs = [Path(file).read_bytes() for file in files]
    return np.mean(
        [[time_call(side, jpeg)[1] for side in (theirs, encode_jpeg)] for jpeg in jpegs], axis=0
    )


def compare_encoding(run):
    theirs, ours = time_encoding(run.model, list_test_images(run, ENCODED_IMAGES))
    print_ratio("JPEG to vector", "VLFeat", theirs, ours, "ms")
    sift, cosines = run.model.channels["sift"][0], []
    for file in list_test_images(run, 50):
        grey = decode_image(Path(file).read_bytes()).grey
        ours, (theirs, _) = (
            sift.describe_scale(grey),
            vlfeat.compute_dense_sift(grey, sift.patch, sift.step),
        )
        cosines += list(np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1).clip(1))
    print(f"Median cosine between the two SIFTs: {np.median(cosines):.4f}")


def compare_gmm(run):
    arrays = (run.store.read(name, Descriptors._fields) for name in run.sample()["sift"].artifacts)
    sample = concatenate_descriptors(Descriptors(**each) for each in arrays)
    points = run.fit_vocabularies()["sift"].projection(sample)
    # The sample is a million points; the held-out ones come from images outside it.
    sift, pca = run.model.channels["sift"][0], run.fit_vocabularies()["sift"].projection
    others = sift.describe(
        [decode_image(Path(file).read_bytes()) for file in list_test_images(run, 400)]
    )
    held_out = np.concatenate([pca(each)[::12] for each in others])
    points = np.random.default_rng(0).permutation(points)

    def compute_likelihood(mixture):
        return mixture.compute_statistics(held_out).log_likelihood / len(held_out)

    def fit_scikit_learn(x, floor):
        peer = GaussianMixture(
            256,
            covariance_type="diag",
            max_iter=30,
            tol=0,
            reg_covar=floor,
            init_params="k-means++",
            random_state=0,
        )
        with warnings.catch_warnings(action="ignore"):
            peer.fit(x)
        return Gmm(
            *(each.astype(float) for each in (peer.weights_, peer.means_, peer.covariances_))
        )

    def fit_vlfeat(x, floor):
        return vlfeat.fit_gmm(x, 256, 30, floor)

    def iterate_em(x, floor, tolerance):
        """Yield the time and the likelihood after each round. Evaluation is not timed."""
        em, split = StepwiseEm(256, floor / x.var(axis=0), tolerance), len(x) - len(x) // 32
        start, seconds = time_call(em.initialise, x, 0)
        rounds = em.iterate_rounds(start, split, partial(em.run_e_step, x[:split], x[split:]))
        while True:
            progress, spent = time_call(next, rounds, None)
            if not progress:
                return
            seconds += spent
            yield seconds, compute_likelihood(em.build_gmm(progress))

    list(iterate_em(points[:5000], 1, 1))
    x = points[:GMM_POINTS]
    # The peers take one floor for all dimensions, and blank patches are exactly at it.
    floor = float(0.01 * x.var(axis=0).min())
    path = list(iterate_em(x, floor, StepwiseEm.tolerance / 4))
    *_, usual = iterate_em(x, floor, StepwiseEm.tolerance)
    for peer, fit in {"VLFeat": fit_vlfeat, "scikit-learn": fit_scikit_learn}.items():
        mixture, theirs = time_call(fit, x, floor)
        reached = next((seconds for seconds, q in path if q >= compute_likelihood(mixture)), np.inf)
        print_ratio(
            f"GMM, {len(x):,} descriptors, to {compute_likelihood(mixture):.2f}",
            peer,
            theirs,
            reached,
        )
    print(f"At its usual tolerance dfisher stops after {usual[0]:.2f} s, at {usual[1]:.2f}")


def compare_sgd(run):
    """Train on VOC's train, until val is within 0.3 mAP of the exact SVM."""
    c = run.train()["voc"].model.classifiers[0].c
    rows, (targets, val) = read_vectors(run, "voc").split(), read_targets(run)
    x, validation = (
        Packed.concatenate([rows[i] for i in np.flatnonzero(mask)]) for mask in (~val, val)
    )
    target = compute_map(compute_exact_scores(x, targets[~val], c, validation), targets[val]) - 0.3
    signs = run.vary({"fisher.codes": "1bit"}).train()["voc"].held_out_scores
    one_bit_map = compute_map(signs, targets[val])
    run.close()

    def train_dfisher():
        store, names = Store("memory://peers"), [str(i) for i in range(0, len(x.filled), 256)]
        for name, chunk in zip(names, x.split(256), strict=True):
            store.write(name, chunk.to_arrays())
        count = len(x.filled)
        starts = np.append(np.arange(0, count, 256), count)

        def read_chunk(index):
            return Packed.from_arrays(worker_cache.read(store, names[index]))

        part = Partition(read_chunk, starts, targets[~val], np.zeros(count, bool), np.arange(count))
        sums, seconds = time_call(part.sum_rows)
        solver, duals = Solver(*Solver.compute_centring(sums), c=c), part.initialise_duals()
        iterate = solver.initialise(targets.shape[1])
        while iterate.convergence.active.any():
            (update, duals), sweeping = time_call(part.sweep, solver, iterate, duals, True)
            iterate, merging = time_call(solver.merge, iterate, update)
            seconds += sweeping + merging
            if (
                compute_map(solver.extract_weights(iterate).score(validation), targets[val])
                >= target
            ):
                return seconds, iterate.convergence.passes
        return np.inf, iterate.convergence.passes

    dense, dense_validation = x.unpack(), validation.unpack()
    centre = dense.mean(axis=0)
    dense -= centre
    dense_validation -= centre

    def iterate_peer_passes(a, b, settings, max_passes):
        """Yield SGDClassifier's time and mAP after each pass, on rows centred beforehand."""
        spread = np.vecdot(a, a).mean()
        scaled = {
            "alpha": settings["alpha"] * spread / (c * len(a)),
            "eta0": settings["eta0"] / spread,
        }
        peers = [SGDClassifier(**settings | scaled, random_state=0) for _ in targets.T]
        seconds = 0.0
        for _ in range(max_passes):
            for peer, y in zip(peers, targets[~val].T, strict=True):
                signs = np.where(y > 0, 1, -1)
                with sklearn.config_context(assume_finite=True):
                    seconds += time_call(peer.partial_fit, a, signs, [-1, 1], y != 0)[1]
            weights = np.vstack([peer.coef_ for peer in peers]).astype("f")
            yield seconds, compute_map(b @ weights.T, targets[val])

    # Its best settings are searched on the first region alone, which is eight times cheaper.
    grid = [
        {"learning_rate": "constant", "eta0": eta, "alpha": 1, "average": False}
        for eta in (0.1, 0.3, 1)
    ]
    grid += [
        {"learning_rate": "constant", "eta0": eta, "alpha": 1, "average": True} for eta in (0.3, 1)
    ]
    grid += [{"learning_rate": "optimal", "eta0": 1, "alpha": a, "average": False} for a in (4, 16)]
    region = [
        np.ascontiguousarray(each[:, : dense.shape[1] // 8]) for each in (dense, dense_validation)
    ]
    found = [[quality for _, quality in iterate_peer_passes(*region, each, 6)] for each in grid]
    near = max(map(max, found)) - 0.3
    ranks = [(next((i for i, q in enumerate(path) if q >= near), 99), -max(path)) for path in found]
    # The best three then train on whole vectors, until one reaches the target.
    candidates = [grid[i] for i in sorted(range(len(grid)), key=ranks.__getitem__)[:3]]
    trajectories = zip(
        *(iterate_peer_passes(dense, dense_validation, each, 10) for each in candidates),
        strict=True,
    )
    for passes, results in enumerate(trajectories, 1):
        best = max(range(len(candidates)), key=lambda i: results[i][1])
        seconds, quality = results[best]
        if quality >= one_bit_map:
            each = 1000 * seconds / len(dense) / targets.shape[1]
            print(
                f"SGDClassifier matches 1-bit codes ({one_bit_map:.1f} mAP) in {passes} passes: "
                f"{each:.2f} ms for each image and class"
            )
            one_bit_map = np.inf
        if quality >= target:
            break
    train_dfisher()
    our_seconds, our_passes = train_dfisher()
    print_ratio(f"20 classifiers, to {target:.1f} mAP", "`SGDClassifier`", seconds, our_seconds)
    print(f"dfisher: {our_passes} passes")
    print(f"SGDClassifier: {passes} passes, {quality:.1f} mAP, {candidates[best]}")


def main():
    parts = {"encode": compare_encoding, "gmm": compare_gmm, "sgd": compare_sgd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc")
    parser.add_argument("run")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    if not vlfeat.has_simd():
        parser.error("this build of VLFeat has no SIMD kernels; use conda-forge's")
    with open_paper_run(arguments.voc, arguments.run) as run:
        run.evaluate()
        run.close()
        with use_one_thread():
            for name in arguments.parts:
                parts[name](run)


if __name__ == "__main__":
    main()
