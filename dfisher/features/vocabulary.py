"""A channel's fitted PCA and mixture, as the model stores them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dfisher.maths.fisher.mixture import Gmm
from dfisher.maths.fisher.pca import Projection
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A channel's fitted PCA and mixture."""

    name: str
    """Its artifact in the model's store."""
    projection: Projection
    gmm: Gmm

    @classmethod
    def load(cls, models: Store, name: str) -> Self:
        arrays = models.read(name)
        projection = Projection(arrays["mean"], arrays["axes"], bool(arrays["xy"]))
        return cls(name, projection, Gmm(arrays["weights"], arrays["means"], arrays["variances"]))

    @property
    def checksum(self) -> str:
        """A hash of its values, which a fit on other hardware may change under the same name."""
        return compute_fingerprint(self.projection.axes, self.gmm.means, self.gmm.variances)

    def save(self, models: Store) -> None:
        pca, gmm = self.projection, self.gmm
        arrays = {"mean": pca.mean, "axes": pca.axes, "xy": np.array(pca.xy)}
        arrays |= {"weights": gmm.weights, "means": gmm.means, "variances": gmm.variances}
        models.write(self.name, arrays)
