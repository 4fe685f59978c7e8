"""The stored histogram classifiers, which score an image by its best window (section 3.5)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dfisher.execution import worker_cache
from dfisher.execution.upstream import stop_if_cancelled
from dfisher.learners.protocol import EncodedChunk, Prediction
from dfisher.maths.histograms.windows import list_sliding_windows
from dfisher.maths.histograms.words import WordMaps
from dfisher.storage.store import Store
lazy from dfisher.learners.histograms.rows import MAX_BATCH_WINDOWS
lazy from dfisher.maths.forests import members
lazy from dfisher.maths.forests.directions import Directions, compute_responses
lazy from dfisher.maths.histograms.pyramids import Blocks, build_pyramids
lazy from dfisher.maths.histograms.svm import KernelSvm


@dataclass(frozen=True)
class SlidingClassifier:
    """Scores each window's pyramids, and gives each class the score of its best."""

    channels: tuple[str, ...]
    pieces: tuple[str, ...]
    classes: int
    levels: int
    scales: int

    def predict(self, models: Store, chunk: EncodedChunk) -> Prediction:
        """Slide windows over each image as it is. Other views are only for training."""
        maps = [WordMaps.from_arrays(chunk.vectors[name]) for name in self.channels]
        chosen = np.arange(0, maps[0].image_count, len(chunk.views))[chunk.images]
        windows, score = list_sliding_windows(self.scales), self.load_scorer(models)
        scores = np.empty((len(chosen), self.classes), np.float32)
        best_windows = np.empty(scores.shape, int)
        step = max(MAX_BATCH_WINDOWS // len(windows), 1)
        for start in range(0, len(chosen), step):
            stop_if_cancelled()
            batch = slice(start, start + step)
            rows, tiled = chosen[batch].repeat(len(windows)), np.tile(windows, (step, 1))
            found = score(build_pyramids(maps, rows, tiled[: len(rows)], self.levels))
            found = found.reshape(-1, len(windows), self.classes)
            scores[batch], best_windows[batch] = found.max(axis=1), found.argmax(axis=1)
        return Prediction(scores, windows=windows[best_windows])

    def get_class_weights(self, models: Store, class_index: int) -> None:
        return None

    def load_scorer(self, models: Store) -> Callable[[Blocks], np.ndarray]:
        """Return the function from N pyramids to their scores (N, classes)."""
        raise NotImplementedError


class SvmClassifier(SlidingClassifier):
    """Its one artifact holds the machines and their support vectors."""

    def load_scorer(self, models: Store) -> Callable[[Blocks], np.ndarray]:
        return KernelSvm.from_arrays(worker_cache.read(models, self.pieces[0])).score


class ForestClassifier(SlidingClassifier):
    """Its artifacts are each channel's directions, and then batches of trees or ferns."""

    def load_scorer(self, models: Store) -> Callable[[Blocks], np.ndarray]:
        stored = [worker_cache.read(models, name) for name in self.pieces]
        pools = [Directions.from_arrays(arrays) for arrays in stored[: len(self.channels)]]
        forest = [*members.from_arrays(arrays) for arrays in stored[len(pools) :]]
        return lambda blocks: members.classify(
            forest, compute_responses(pools, blocks), self.classes
        )
