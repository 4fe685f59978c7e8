"""Choosing the images and curves that show how the saved model does on each class."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from dfisher.comparison import EvaluationScores
from dfisher.comparison.performance import ModelSummary, ScoredImages
from dfisher.comparison.selection import DefaultModel
from dfisher.dataset.image_table import ImageTable
from dfisher.maths.statistics.metrics import interpolate_precision
from dfisher.report.contents import SAVED_MODEL, ClassExhibit, Photo, build_photos

DETAILED_CLASS_COUNT = 20
"""How many of the worst classes get curves and heat maps."""

_MAX_PHOTOS = 2000
_PHOTOS_PER_CLASS = 2, 7
_MAX_CONFUSED_CLASSES = 3
_RECALLS = np.linspace(0, 1, 101)


def choose_class_exhibits(
    table: ImageTable,
    evaluation: EvaluationScores,
    model: DefaultModel,
    summary: ModelSummary,
    images: ScoredImages,
) -> list[ClassExhibit]:
    """Return an exhibit for each class that ``summary`` measures, worst first."""
    classes, figures = evaluation.classes, summary.recall or summary.ap
    names = sorted(figures, key=lambda name: (figures[name], summary.ap.get(name, 0)))
    if not names:
        return []
    column_of = {name: column for column, name in enumerate(classes)}
    predicted = _predict_classes(model, images.scores, single_label=bool(summary.recall))
    limit = int(np.clip(_MAX_PHOTOS // len(names), *_PHOTOS_PER_CLASS))
    chosen = {
        name: _choose_images(images, predicted, column_of[name], limit)
        for name in names[: _MAX_PHOTOS // limit]
    }
    photos = build_photos(table, images.rows[[*indices for indices in chosen.values()]])

    def build_photo(index: int, column: int) -> Photo:
        photo, labels = photos[images.rows[index]], list(compress(classes, predicted[index]))
        caption = f"predicted {', '.join(labels) or 'nothing'}"
        if predicted[index, column] == (images.targets[index, column] > 0):
            return replace(photo, caption=caption)
        return photo.add_suggestion(caption, labels)

    def build_exhibit(rank: int, name: str) -> ClassExhibit:
        column = column_of[name]
        positive = images.targets[:, column] > 0
        missed = positive & ~predicted[:, column]
        counts = (predicted[missed] & (images.targets[missed] < 0)).sum(axis=0)
        confused = np.argsort(-counts, kind="stable")[:_MAX_CONFUSED_CLASSES]
        return ClassExhibit(
            name,
            int(positive.sum()),
            [(classes[other], int(counts[other])) for other in confused if counts[other]],
            [build_photo(index, column) for index in chosen.get(name, ())],
            _measure_precision(evaluation, images, column) if rank < DETAILED_CLASS_COUNT else {},
        )

    return [build_exhibit(*each) for each in enumerate(names)]


def _predict_classes(model: DefaultModel, scores: np.ndarray, *, single_label: bool) -> np.ndarray:
    """Return (images, classes) bool: the labels that ``predict`` gives."""
    predicted, known = np.zeros(scores.shape, bool), model.fusion.get_weights().any(axis=0)
    calibration = model.calibration
    if single_label or calibration is None or calibration.thresholds is None:
        predicted[np.arange(len(scores)), np.nanargmax(scores, axis=1)] = True
    else:
        probabilities = calibration.compute_probabilities(scores[:, known])
        predicted[:, known] = probabilities >= calibration.thresholds
    return predicted


def _choose_images(
    images: ScoredImages, predicted: np.ndarray, column: int, limit: int
) -> list[int]:
    """Return the indices of a class's worst misses, worst false positives and best hits."""
    targets, is_predicted = images.targets[:, column], predicted[:, column]

    def rank_images(mask: np.ndarray) -> list[int]:
        indices = np.flatnonzero(mask)
        return indices[np.argsort(-images.scores[indices, column], kind="stable")].tolist()

    misses = rank_images((targets > 0) & ~is_predicted)[::-1]
    false_positives = rank_images((targets < 0) & is_predicted)
    hits = rank_images((targets > 0) & is_predicted)
    # One correct image shows what the class looks like, unless that would crowd out the errors.
    error_limit = limit - (bool(hits) and limit > 2)
    misses = misses[: error_limit - min(len(false_positives), error_limit // 2)]
    return [*[*misses, *false_positives][:error_limit], *hits][:limit]


def _measure_precision(
    evaluation: EvaluationScores, images: ScoredImages, column: int
) -> dict[str, Sequence[float]]:
    scores = {SAVED_MODEL: images.scores}
    if evaluation.test and len(evaluation.sources) > 1:
        scores |= evaluation.test.scores
    curves = {
        name: interpolate_precision(each[:, [column]], images.targets[:, [column]], _RECALLS)[0]
        for name, each in scores.items()
    }
    return {name: curve for name, curve in curves.items() if not np.isnan(curve[0])}
