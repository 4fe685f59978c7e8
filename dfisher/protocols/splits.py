"""The Caltech protocol: n training images of each class, over several random splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dfisher.api.runs import Run
from dfisher.audit.issues import IssueType
from dfisher.audit.leaks import tabulate_matches
from dfisher.audit.matching import match_images
from dfisher.dataset.image_table import select_classes
from dfisher.dataset.training_set import TrainingSet
from dfisher.errors import DfisherError
from dfisher.execution.context import Context
from dfisher.learners.ensemble import predict_cached, train_model
from dfisher.maths.statistics.metrics import compute_class_accuracy
from dfisher.maths.statistics.splits import hash_keys
from dfisher.protocols.common import Path, open_run, save_table, write_leaks

SOURCE = "images"
"""The name of the one source in a run of this protocol."""

CLUTTER = ("background_google", "257.clutter")
HELD_OUT = 5

_PUBLISHED = {15: (34.7, 0.2), 30: (40.8, 0.1), 45: (45.0, 0.2), 60: (47.9, 0.4)}


class Split(NamedTuple):
    """The images to learn from, and a mask of those to test on."""

    training_set: TrainingSet
    test: np.ndarray


def table3(
    source: Path,
    out: Path,
    *,
    train_images: Sequence[int] = tuple(_PUBLISHED),
    test_images: int | None = None,
    splits: int = 5,
    **arguments: Any,
) -> pd.DataFrame:
    """Mean per-class accuracy, with its deviation over splits, for each number of training images.

    Images are encoded once, with one vocabulary that sees a sample of them all but no labels.
    ``test_images`` caps each class's test images; by default all the rest are tested.
    """
    with open_run(out, arguments, train={SOURCE: source}) as run:
        list_split_classes(run, max(train_images))  # Refuse before any image is encoded.
        rows, leaks = [], []

        def measure(run: Run, count: int, repeat: int) -> float:
            split = draw_split(run, train_images=count, test_images=test_images, repeat=repeat)
            name, table = split.training_set.name, split.training_set.table
            matches = match_images(run.context, name, table, split.training_set.used, split.test)
            issues = tabulate_matches(table, IssueType.LEAK, matches, remove_copies=False)
            leaks.append(replace(issues, source=np.full(len(issues), name, object)))
            return measure_accuracy(run.context, split)

        for count in train_images:
            found = [run.attempt(partial(measure, count=count, repeat=i)) for i in range(splits)]
            deviation = np.std(found, ddof=1) if splits > 1 else np.nan
            rows.append((count, np.mean(found), deviation, *_PUBLISHED.get(count, (np.nan,) * 2)))
        write_leaks(run, leaks)
        columns = [
            "training images",
            "accuracy",
            "deviation",
            "paper (Caltech-256)",
            "paper's deviation",
        ]
        return save_table(run, "table3.csv", pd.DataFrame(rows, columns=columns))


def draw_split(
    run: Run,
    *,
    train_images: int,
    test_images: int | None,
    repeat: int,
    most_classes: int | None = None,
) -> Split:
    """One random split. Of each class's training images, five (at most a third) are held out."""
    table, classes = run._build_table(), list_split_classes(run, train_images)[:most_classes]
    priorities = hash_keys(table.digests, run.settings.seed, repeat, 3)
    labels, usable = select_classes(table.labels, classes), table.select_sources(SOURCE)
    by_class = labels.states.tocsc()
    used, held_out, borrowed, test = np.zeros((4, len(table)), bool)
    for images in np.split(by_class.indices, by_class.indptr[1:-1]):
        images = images[usable[images]]
        images = images[np.argsort(priorities[images], kind="stable")]
        used[images[:train_images]] = True
        held_out[images[: min(HELD_OUT, train_images // 3)]] = True
        test[images[train_images:][:test_images]] = True
    name = f"{train_images} a class, split {repeat + 1}"
    return Split(TrainingSet(name, table, labels, used, held_out, borrowed, table.digests), test)


def measure_accuracy(context: Context, split: Split) -> float:
    """Train on a split, and return the mean per-class accuracy on its test images, in percent."""
    training_set, test = split
    model, label = train_model(context, training_set).model, f"Scoring {training_set.name}"
    scores = predict_cached(context, label, model, training_set.table, test).scores
    targets = training_set.labels.to_targets(np.flatnonzero(test), model.classes)
    return 100 * float(np.nanmean(compute_class_accuracy(scores, targets)))


def list_split_classes(run: Run, train_images: int) -> tuple[str, ...]:
    """The classes but for clutter, which must each have an image left to test on."""
    labels = run.list_images()[SOURCE].labels
    if not labels.single_label:
        raise DfisherError("This protocol needs exactly one class for each image.")
    counts = dict(zip(labels.classes, labels.counts, strict=True))
    classes = tuple(name for name in counts if name.lower() not in CLUTTER)
    if len(classes) < 2:
        raise DfisherError("This protocol needs at least two classes.")
    if counts[smallest := min(classes, key=counts.__getitem__)] <= train_images:
        raise DfisherError(
            f"{smallest!r} has {counts[smallest]} images, which leaves none to test after training "
            f"on {train_images}. Give --train-images below {counts[smallest]}."
        )
    return classes
