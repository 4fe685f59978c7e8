"""What the stages up to training produce, for the comparison and the report to read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dfisher.audit.issues import IssueTable
from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import Context
from dfisher.learners.ensemble import TrainedModel, predict_cached
from dfisher.learners.protocol import Prediction
from dfisher.learners.ridge import RidgeSolver, open_ridge_solver
from dfisher.learners.scoring import align_class_columns


@dataclass(frozen=True, eq=False)
class TrainingOutputs:
    context: Context
    table: ImageTable
    issues: IssueTable
    trained: Mapping[str, TrainedModel]
    """By the name of the training set."""

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """Those of every model, and of the test set."""
        test_classes = (
            self.table.corpora["test"].labels.classes if self.context.settings.test else ()
        )
        return tuple(
            sorted({*each.model.classes for each in self.trained.values()} | {*test_classes})
        )

    @cached_property
    def ridge(self) -> RidgeSolver | None:
        """The run's one ridge solver, whose Gram matrix or sums all its callers share."""
        return open_ridge_solver(self.context, self.table)

    def get_targets(self, mask: np.ndarray) -> np.ndarray:
        """Return (images of ``mask``, classes)."""
        return self.table.labels.to_targets(np.flatnonzero(mask), self.classes)

    def predict(self, name: str, mask: np.ndarray) -> Prediction:
        """Score the images of ``mask`` with the model ``name``, over its own classes."""
        model = self.trained[name].model
        return predict_cached(self.context, f"Scoring with {name}", model, self.table, mask)

    def compute_scores(self, name: str, mask: np.ndarray) -> np.ndarray:
        """Return (images of ``mask``, classes), with NaN for the classes that ``name`` lacks."""
        own_classes = self.trained[name].model.classes
        return align_class_columns(self.predict(name, mask).scores, own_classes, self.classes)
