"""Train Fisher-vector image classifiers on Dask, and learn which source is worth training on."""

# The imports are lazy so that `dfisher --help` loads neither numba nor Dask.
lazy from dfisher.api.curation import Curation, curate
lazy from dfisher.api.inspection import inspect, prune
lazy from dfisher.api.model import Model
lazy from dfisher.api.results import Results
lazy from dfisher.api.runs import Run, run
lazy from dfisher.api.vectors import Vectors, encode
lazy from dfisher.errors import DfisherError
lazy from dfisher.features.embeddings import Embeddings
lazy from dfisher.features.networks import Network
lazy from dfisher.maths.descriptors.colour import Colour
lazy from dfisher.maths.descriptors.protocol import Descriptors
lazy from dfisher.maths.descriptors.sift import Sift

__all__ = [
    "Colour",
    "Curation",
    "Descriptors",
    "DfisherError",
    "Embeddings",
    "Model",
    "Network",
    "Results",
    "Run",
    "Sift",
    "Vectors",
    "curate",
    "encode",
    "inspect",
    "prune",
    "run",
]
