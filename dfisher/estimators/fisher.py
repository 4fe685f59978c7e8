"""PCA, the mixture and the Fisher encoder as one transformer."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pydantic
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from dfisher.config.settings import FisherSettings, VocabularySettings
from dfisher.estimators import inputs
from dfisher.estimators.inputs import BadInputError, Seed
from dfisher.estimators.mixture import MiniBatchGmm
from dfisher.estimators.standardiser import Standardiser
from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.fisher.encoder import FisherEncoder
from dfisher.maths.fisher.pca import Moments, Projection
from dfisher.maths.fisher.pyramid import Pyramid

_SAMPLE = 2048  # descriptors per Gaussian
_PCA_SAMPLE = 2**16
_MAX_PRECISION = 1e6  # (μ/σ)² at which float32 loses a tenth of a nat in each dimension


class _Settings(VocabularySettings):
    n_dimensions: pydantic.PositiveInt | None


class FisherTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Encodes each image's local descriptors as its improved Fisher vector.

    ``X`` has an item for each image: a (T, D) array, or :class:`dfisher.Descriptors`, whose
    positions ``pyramid`` and ``xy`` need. An image without descriptors gives zeros.

    Parameters
    ----------
    n_components
        The number of Gaussians, K.
    n_dimensions
        The most values that PCA leaves, the position included. None turns PCA off.
    xy, variance_floor, pyramid, power, per_gaussian, l2
        As a run's ``vocabulary`` and ``fisher`` settings.
    n_jobs
        The number of threads that encode.
    random_state
        Seeds the sample and the mixture.

    Attributes
    ----------
    gmm_
        The mixture of the reduced descriptors.
    shape_
        The layout of a vector: regions, K, the gradients of the means then the deviations, and
        dimensions.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        n_dimensions: int | None = 64,
        xy: bool = False,
        variance_floor: float = 0.01,
        pyramid: tuple[str, ...] = ("1x1",),
        power: float = 0.5,
        per_gaussian: float = 0.0,
        l2: bool = True,
        n_jobs: int | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.n_dimensions = n_dimensions
        self.xy = xy
        self.variance_floor = variance_floor
        self.pyramid = pyramid
        self.power = power
        self.per_gaussian = per_gaussian
        self.l2 = l2
        self.n_jobs = n_jobs
        self.random_state = random_state

    @classmethod
    def from_gmm(cls, gmm: Any, **parameters: Any) -> Self:
        """A fitted transformer without PCA, from a MiniBatchGmm or a diagonal GaussianMixture."""
        check_is_fitted(gmm)
        if gmm.covariance_type != "diag" or parameters.get("xy"):
            raise BadInputError("from_gmm needs covariance_type='diag', and cannot append xy.")
        fitted = cls(len(gmm.weights_), n_dimensions=None, **parameters)
        fitted._width, fitted._projection = gmm.means_.shape[1], None
        return fitted._set_mixture(gmm, fitted._validate_settings())

    def fit(self, X: Iterable[Any], y: Any = None) -> Self:
        """Fit PCA and the mixture to an even sample of all the images' descriptors."""
        settings, rng = self._validate_settings(), inputs.create_generator(self.random_state)
        images = [image for image in self._validate_images(X, None) if len(image.values)]
        total = sum(len(image.values) for image in images)
        if total < 2 * self.n_components:
            raise BadInputError(
                f"The images have {total} descriptors, too few for n_components="
                f"{self.n_components}. Give more images, use smaller patches, or ask for fewer."
            )
        fraction = min(max(_SAMPLE * self.n_components, _PCA_SAMPLE) / total, 1)
        indices = [rng.permutation(len(v))[: math.ceil(fraction * len(v))] for v, _ in images]
        values, patches = (
            np.concatenate([array[rows] for array, rows in zip(arrays, indices, strict=True)])
            for arrays in zip(*images, strict=True)
        )
        assert_all_finite(values, input_name="X")
        self._width = values.shape[1]
        self._fit_projection(inputs.sample_rows(values, _PCA_SAMPLE, rng))
        seed = int(rng.integers(2**31))
        gmm = MiniBatchGmm(self.n_components, variance_floor=self.variance_floor, random_state=seed)
        return self._set_mixture(gmm.fit(self._project(Descriptors(values, patches))), settings)

    def transform(self, X: Iterable[Any]) -> np.ndarray:
        """The vectors (images, regions × K × 2 × dimensions), as float32."""
        check_is_fitted(self)
        images = self._validate_images(X, self._width)
        vectors = np.zeros((len(images), *self.shape_), np.float32)

        def encode_row(index: int) -> None:
            if len(images[index].values):
                points = self._standardiser(self._project(images[index]))
                try:
                    vectors[index] = self._encoder(points, images[index].patches)
                except ValueError as error:
                    raise BadInputError(f"Image {index} cannot be encoded: {error}.") from None

        if self.n_jobs is None:  # A small image takes less time than joblib's start-up.
            for index in range(len(images)):
                encode_row(index)
        else:
            Parallel(self.n_jobs, require="sharedmem")(map(delayed(encode_row), range(len(images))))
        return vectors.reshape(len(images), self._n_features_out)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    @property
    def _n_features_out(self) -> int:
        return math.prod(self.shape_)

    def _validate_settings(self) -> FisherSettings:
        with inputs.validating_parameters(self, gaussians="n_components"):
            shared: dict[str, Any] = {"xy": self.xy, "variance_floor": self.variance_floor}
            _Settings(gaussians=self.n_components, n_dimensions=self.n_dimensions, **shared)
            if self.xy and (self.n_dimensions or 3) < 3:
                raise ValueError("with xy, n_dimensions must be at least 3")
            return FisherSettings(
                pyramid=self.pyramid, power=self.power, per_gaussian=self.per_gaussian, l2=self.l2
            )

    def _fit_projection(self, sample: np.ndarray) -> None:
        self._projection: Projection | None = None
        self._input_standardiser = Standardiser.from_sample(sample)
        if self.n_dimensions:
            moments = Moments.from_values(self._input_standardiser(sample))
            self._projection = Projection.fit(moments, self.n_dimensions, xy=self.xy)
        elif self.xy:
            self._projection = Projection(np.zeros(self._width), np.eye(self._width), xy=True)

    def _project(self, image: Descriptors) -> np.ndarray:
        if self._projection is None:
            return image.values
        if self._input_standardiser.changes_values:
            image = image._replace(values=self._input_standardiser(image.values))
        return self._projection(image)

    def _set_mixture(self, gmm: Any, settings: FisherSettings) -> Self:
        self._standardiser, scaled = Standardiser.from_mixture(gmm)
        if (scaled.means**2 / scaled.variances).max() > _MAX_PRECISION:
            warnings.warn(
                "Some Gaussians are too narrow for float32, so their part of each vector is "
                "inexact. Fit the mixture with a larger reg_covar or variance_floor.",
                stacklevel=3,
            )
        pyramid = Pyramid.parse(settings.pyramid)
        self._encoder = FisherEncoder(
            scaled, pyramid, settings.power, settings.per_gaussian, settings.l2
        )
        self.gmm_, self.shape_ = gmm, self._encoder.shape
        return self

    def _validate_images(self, images: Iterable[Any], width: int | None) -> list[Descriptors]:
        """The images as descriptors, all of one ``width``."""
        needs_positions = self.xy or self._validate_settings().pyramid != ("1x1",)
        checked = []
        for index, image in enumerate(images):
            values = np.asarray(image.values if isinstance(image, Descriptors) else image)
            if values.shape[:1] == (0,):
                values = np.empty((0, 0), np.uint8)
            elif values.ndim != 2 or values.shape[1] != (width := width or values.shape[1]):
                raise BadInputError(
                    f"Image {index} has descriptors of shape {values.shape}, not "
                    f"(T, {width or 'D'}). Give a sequence with one such array for each image."
                )
            if isinstance(image, Descriptors):
                patches = np.asarray(image.patches, np.float32)
                if patches.shape != (len(values), 4):
                    raise BadInputError(f"Image {index} needs patches of shape ({len(values)}, 4).")
            elif needs_positions and len(values):
                raise BadInputError(
                    "pyramid and xy need positions. Give each image as "
                    "dfisher.Descriptors(values, patches), as DenseSift does."
                )
            else:
                patches = np.zeros((len(values), 4), np.float32)
            if values.dtype not in inputs.DTYPES:
                values = values.astype(inputs.DTYPES[0], casting="same_kind")
            checked.append(Descriptors(values, patches))
        return checked
