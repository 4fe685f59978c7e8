"""From a channel's descriptors to its stored vectors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dfisher.config.settings import ChannelSettings
from dfisher.errors import DfisherError
from dfisher.features.embeddings import Embeddings
from dfisher.features.vocabulary import Vocabulary
from dfisher.maths.descriptors.protocol import Descriptor, Descriptors
from dfisher.maths.fisher.contributions import compute_fisher_contributions
from dfisher.maths.fisher.encoder import FisherEncoder
from dfisher.maths.fisher.pca import Projection
from dfisher.maths.fisher.pooling import compute_pooled_contributions, pool_descriptors
from dfisher.maths.fisher.pyramid import Pyramid
from dfisher.maths.histograms.words import EMPTY_MAP, Quantiser, WordMaps, count_bins
from dfisher.maths.linear.codes import Codes, Packed
from dfisher.sources.decoding import DecodedImage
from dfisher.storage.artifacts import Arrays


@dataclass(frozen=True, eq=False)
class PackedFisherEncoder:
    """Encodes rows as packed Fisher vectors."""

    projection: Projection
    fisher: FisherEncoder
    codes: Codes

    @property
    def inputs(self) -> dict[str, object]:
        """The settings that the vectors depend on, beside the vocabulary."""
        fisher = self.fisher
        norms = {"power": fisher.power, "per_gaussian": fisher.per_gaussian, "l2": fisher.l2}
        return {"pyramid": fisher.pyramid.grids, **norms, "codes": self.codes}

    @property
    def length(self) -> int:
        return math.prod(self.fisher.shape)

    def encode(self, rows: Sequence[Descriptors]) -> Packed:
        return Packed.from_vectors(
            map(self.compute_vector, rows), len(rows), self.length, self.codes
        )

    def finish(self, batches: Sequence[Packed]) -> Arrays:
        return Packed.concatenate(batches).to_arrays()

    def compute_vector(self, row: Descriptors) -> np.ndarray:
        """One row's vector, before it is packed."""
        if not len(row.values):
            return np.zeros(self.fisher.shape, np.float32)
        return self.fisher(self._project_row(row), row.patches)

    def compute_contributions(self, row: Descriptors, weights: np.ndarray) -> np.ndarray:
        """Each descriptor's part of the product of the packed vector with flat ``weights``."""
        points, shape = self._project_row(row), self.fisher.shape
        packed = Packed.from_vectors([self.fisher(points, row.patches)], 1, self.length, self.codes)
        vector, weights = (a[: self.length].reshape(shape) for a in (packed.unpack()[0], weights))
        return compute_fisher_contributions(self.fisher, points, row.patches, vector, weights)

    def _project_row(self, row: Descriptors) -> np.ndarray:
        return self.projection(row, self._tolerance)

    @cached_property
    def _tolerance(self) -> float:
        """A twentieth of the smallest σ on any axis of the PCA, which grey images can make tiny."""
        variances = self.fisher.gmm.variances[:, : self.projection.axes.shape[1]]
        return math.sqrt(variances.min(initial=math.inf)) / 20


@dataclass(frozen=True)
class PooledEncoder:
    """Encodes rows as the means of their descriptors, in float16."""

    descriptor: Descriptor

    @property
    def inputs(self) -> dict[str, object]:
        return {"encoding": "pooled"}

    def encode(self, rows: Sequence[Descriptors]) -> list[np.ndarray | None]:
        return [pool_descriptors(row) if len(row.values) else None for row in rows]

    def finish(self, batches: Sequence[list[np.ndarray | None]]) -> Arrays:
        rows = [row for batch in batches for row in batch]
        length = next((row.size for row in rows if row is not None), None) or self._measure_length()
        vectors = (np.zeros(length) if row is None else row for row in rows)
        packed = Packed.from_vectors(vectors, len(rows), length, "float16")
        return {**packed.to_arrays(), "length": np.array(length)}

    def compute_contributions(self, row: Descriptors, weights: np.ndarray) -> np.ndarray:
        """Each descriptor's part of the product of the vector with flat ``weights``."""
        return compute_pooled_contributions(row, weights[: pool_descriptors(row).size])

    def _measure_length(self) -> int:
        """Where no row has descriptors, only the descriptor can say how long they would be."""
        if isinstance(self.descriptor, Embeddings):
            return self.descriptor.length
        noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
        [row] = self.descriptor.describe([DecodedImage.from_array(noise)])
        return pool_descriptors(row).size


@dataclass(frozen=True, eq=False)
class WordEncoder:
    """Encodes rows as maps of their visual words."""

    projection: Projection
    quantiser: Quantiser

    @property
    def inputs(self) -> dict[str, object]:
        return {"encoding": "words", "neighbours": self.quantiser.neighbours}

    def encode(self, rows: Sequence[Descriptors]) -> WordMaps:
        maps = (
            self.quantiser(self.projection(row), row.patches) if len(row.values) else EMPTY_MAP
            for row in rows
        )
        return WordMaps.pack(maps, len(self.quantiser.centres))

    def finish(self, batches: Sequence[WordMaps]) -> Arrays:
        return WordMaps.join(batches).to_arrays()


@dataclass(frozen=True)
class BinEncoder:
    """Encodes rows whose descriptors are histograms already, with each bin as a word."""

    size: int

    @property
    def inputs(self) -> dict[str, object]:
        return {"encoding": "bins"}

    def encode(self, rows: Sequence[Descriptors]) -> WordMaps:
        if any(len(row.values) and row.values.shape[1] != self.size for row in rows):
            raise DfisherError(f"A descriptor with {self.size} bins gave another number of values.")
        return WordMaps.pack(
            (count_bins(*row) if len(row.values) else EMPTY_MAP for row in rows), self.size
        )

    def finish(self, batches: Sequence[WordMaps]) -> Arrays:
        return WordMaps.join(batches).to_arrays()


type VectorEncoder = PackedFisherEncoder | PooledEncoder


def build_encoder(
    channel: ChannelSettings, vocabulary: Vocabulary | None
) -> VectorEncoder | WordEncoder | BinEncoder:
    """The encoder that a channel's settings ask for."""
    if channel.encoded_as == "pooled":
        return PooledEncoder(channel.build_descriptor())
    if channel.encoded_as == "bins":
        return BinEncoder(channel.description["bins"])
    assert vocabulary
    if channel.encoded_as == "words":
        quantiser = Quantiser(vocabulary.gmm.means, channel.words.neighbours)
        return WordEncoder(vocabulary.projection, quantiser)
    settings = channel.fisher
    pyramid = Pyramid.parse(settings.pyramid)
    fisher = FisherEncoder(
        vocabulary.gmm, pyramid, settings.power, settings.per_gaussian, settings.l2
    )
    return PackedFisherEncoder(vocabulary.projection, fisher, settings.stored_as)


def list_vector_inputs(
    channel: ChannelSettings, vocabulary: Vocabulary | None
) -> dict[str, object]:
    """All that a channel's vectors depend on, beside the pixels."""
    fitted = {"vocabulary": vocabulary.checksum} if vocabulary else {}
    return {**channel.description, **fitted, **build_encoder(channel, vocabulary).inputs}
