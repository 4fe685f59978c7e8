"""Dense SIFT as a transformer."""

import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.parallel import Parallel, delayed

from dfisher.config.settings import ImageSettings
from dfisher.errors import DfisherError
from dfisher.estimators.inputs import BadInputError, validating_parameters
from dfisher.maths.descriptors.protocol import Descriptor, Descriptors
from dfisher.maths.descriptors.sift import Sift
from dfisher.sources.loading import load_image


class DenseSift(TransformerMixin, BaseEstimator):
    """Computes SIFT descriptors on a grid, at several scales. It is stateless.

    ``X`` is a sequence of paths, URLs, Pillow images or arrays. An array is grey (height, width)
    or RGB (height, width, 3), with optional alpha, and is converted to 8 bits as a file would be.

    Parameters
    ----------
    patch, step, scales, scale_step, zoom, min_side, root
        As in :class:`dfisher.Sift`.
    max_side
        Larger images are first shrunk to this many pixels along their longer side.
    n_jobs
        The number of threads.
    """

    def __init__(
        self,
        *,
        patch: int = Sift.patch,
        step: int = Sift.step,
        scales: int = Sift.scales,
        scale_step: float = Sift.scale_step,
        zoom: float = Sift.zoom,
        min_side: int = Sift.min_side,
        root: bool = Sift.root,
        max_side: int = 1024,
        n_jobs: int | None = None,
    ) -> None:
        self.patch = patch
        self.step = step
        self.scales = scales
        self.scale_step = scale_step
        self.zoom = zoom
        self.min_side = min_side
        self.root = root
        self.max_side = max_side
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the parameters."""
        self._build_descriptor()
        return self

    def transform(self, X: Iterable[Any]) -> list[Descriptors]:
        """Each image's ``values`` (T, 128) uint8, and the ``patches`` (T, 4) that they describe."""
        if isinstance(X, str | os.PathLike) or _is_one_image(X):
            raise BadInputError(
                "DenseSift takes a sequence of images. Wrap a single one in a list, "
                "and reshape flattened ones to (images, height, width)."
            )
        sift = self._build_descriptor()
        tasks = (delayed(self._describe_image)(sift, *each) for each in enumerate(X))
        return Parallel(self.n_jobs, prefer="threads")(tasks)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags

    def _build_descriptor(self) -> Descriptor:
        with validating_parameters(self):
            ImageSettings(max_side=self.max_side)
            return Sift(**{field.name: getattr(self, field.name) for field in fields(Sift)})

    def _describe_image(self, sift: Descriptor, index: int, image: Any) -> Descriptors:
        try:
            [descriptors] = sift.describe([load_image(image, self.max_side)])
        except DfisherError as error:
            raise BadInputError(f"Image {index} cannot be used: {error}") from None
        return descriptors._replace(patches=descriptors.patches.copy())  # The array is cached.


def _is_one_image(x: Any) -> bool:
    return isinstance(x, np.ndarray) and (x.ndim == 2 or (x.ndim == 3 and x.shape[2] == 3))
