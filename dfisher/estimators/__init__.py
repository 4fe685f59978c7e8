"""scikit-learn estimators over the maths that runs use, for arrays in memory or in Dask."""

from dfisher.estimators.fisher import FisherTransformer
from dfisher.estimators.forests import FernsClassifier, ForestClassifier
from dfisher.estimators.linear import LinearClassifier
from dfisher.estimators.mixture import MiniBatchGmm
from dfisher.estimators.sift import DenseSift

__all__ = [
    "DenseSift",
    "FernsClassifier",
    "FisherTransformer",
    "ForestClassifier",
    "LinearClassifier",
    "MiniBatchGmm",
]
