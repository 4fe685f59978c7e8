"""How close each way of training comes to the exact SVM, on the same vectors of VOC 2007.

python benchmarks/exact.py VOC2007 RUN
"""

import argparse
from dataclasses import replace

import numpy as np
from sklearn.svm import SVC

import dfisher
from dfisher.learners.ensemble import predict_cached, train_model
from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.products import compute_scores
from dfisher.maths.statistics.metrics import compute_average_precision


def open_paper_run(voc, out):
    return dfisher.Run(
        out, train={"voc": f"{voc}#trainval"}, test=f"{voc}#test", preset="paper", progress=False
    )


def read_vectors(run, corpus):
    return Packed.concatenate(
        [Packed.from_arrays(run.store.read(name)) for name in run.encode()[corpus].pieces["sift"]]
    )


def list_source_rows(table, name):
    return np.flatnonzero(table.get_source_names(slice(None)) == name)


def read_targets(run):
    """Return the targets and the held-out mask of the rows of ``read_vectors(run, "voc")``."""
    training_set = run.train()["voc"].examples
    rows = list_source_rows(training_set.table, "voc")
    return training_set.get_targets(rows), training_set.held_out[rows]


def compute_map(scores, targets):
    return 100 * np.mean(compute_average_precision(scores, targets))


def compute_exact_scores(x, targets, c, others):
    """Score ``others`` with libsvm, fitted on the Gram matrix, with its unregularised bias."""
    dense = x.unpack()
    gram = (dense @ dense.T).astype(float)
    spread, steps = gram.diagonal().mean() - gram.mean(), np.zeros(targets.shape)
    for column, y in enumerate(targets.T):
        known = np.flatnonzero(y)
        svm = SVC(C=c / spread, kernel="precomputed").fit(gram[np.ix_(known, known)], y[known])
        steps[known[svm.support_], column] = svm.dual_coef_[0]
    weights = (steps.T.astype("f") @ dense).reshape(targets.shape[1], -1, BLOCK)
    return compute_scores(others, weights.swapaxes(0, 1).copy())


def sort_by_class(run, training_set):
    """Reorder the training set into chunks of one or two classes, as appending can leave them."""
    table, rows = training_set.table, list_source_rows(training_set.table, "voc")
    class_sizes = np.where(training_set.get_targets(rows) > 0, training_set.labels.counts, np.inf)
    order = np.arange(len(table))
    order[rows] = rows[np.argsort(class_sizes.argmin(axis=1), kind="stable")]
    vectors = dict(zip(rows, read_vectors(run, "voc").split(), strict=True))
    artifacts = list(table.vector_artifacts["sift"])
    for chunk in table.find_chunks(table.select_rows(rows)):
        artifacts[chunk] = f"sorted/{artifacts[chunk]}"
        packed = Packed.concatenate([vectors[row] for row in order[table.get_chunk_rows(chunk)]])
        run.store.write(artifacts[chunk], packed.to_arrays())
    table = replace(
        table, vector_artifacts={"sift": tuple(artifacts)}, digests=table.digests[order]
    )
    masks = {"used": training_set.used[order], "held_out": training_set.held_out[order]}
    return replace(training_set, table=table, labels=training_set.labels.take(order), **masks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc")
    parser.add_argument("run")
    arguments = parser.parse_args()
    with open_paper_run(arguments.voc, arguments.run) as run:
        trained = run.train()["voc"]
        training_set, c = trained.examples, trained.model.classifiers[0].c
        table, by_class = training_set.table, sort_by_class(run, training_set)
        test = table.select_sources("test")
        test_targets = table.labels.to_targets(np.flatnonzero(test), training_set.classes)
        for name, settings, data in (
            ("dual steps, 1 partition", {}, training_set),
            ("primal steps, 1 partition", {"rule": "primal"}, training_set),
            ("dual steps, 16 partitions", {"partitions": 16}, training_set),
            ("dual steps, 1 partition, sorted by class", {}, by_class),
            ("dual steps, 4 partitions, sorted by class", {"partitions": 4}, by_class),
        ):
            context = run.vary({"classifier": {"c": c, **settings}}).context
            model = train_model(context, data).model
            scores = predict_cached(context, name, model, table, test).scores
            passes = context.models.read_metadata(model.classifiers[0].pieces[0])["passes"]
            print(f"| {name} | {compute_map(scores, test_targets):.2f} | {passes} |", flush=True)
        targets, _ = read_targets(run)
        exact = compute_exact_scores(
            read_vectors(run, "voc"), targets, c, read_vectors(run, "test")
        )
        print(f"| exact, C = {c:g} | {compute_map(exact, test_targets):.2f} | |")


if __name__ == "__main__":
    main()
