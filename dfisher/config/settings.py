"""Every setting, with its type and meaning. A default here is what the Fisher paper did."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_serializer,
    field_validator,
    model_validator,
)

from dfisher.config import descriptors
from dfisher.errors import redact_url
from dfisher.maths.descriptors.protocol import Descriptor
from dfisher.maths.fisher.pyramid import Pyramid
from dfisher.maths.histograms.windows import ROTATIONS
from dfisher.maths.linear.codes import Codes
from dfisher.maths.linear.sgd import Loss, Rule

RESERVED = ("test", "val", "negatives")
"""The names of the corpora that are not trained on."""

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: v.split(",") if type(v) is str else v)]
Labels = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if type(v) is str else v)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**12)]
LossWeight = Annotated[float, Field(ge=1e-12, le=1e12)]

_MAX_VECTOR_LENGTH = 2**25


class Table(BaseModel):
    """One table of an experiment file."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )


class NamedFrame(NamedTuple):
    """A DataFrame given as a source, and the name of its corpus."""

    name: str
    frame: Any


class SourceSettings(Table):
    """A source, and how its labels become classes. A bare string gives ``source`` alone."""

    source: str
    """A path or URL."""
    classes: dict[str, Labels] = {}
    """Each target class, with the source's labels that mean it. By default labels are classes."""
    is_a: str | None = None
    """ImageNet's is-a file. A synset in ``classes`` then brings its descendants."""
    cap: Count | None = None
    """The most images of one class to train on."""

    _frame: Any = None

    @model_validator(mode="wrap")
    @classmethod
    def _parse_source(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        table = {"source": value} if isinstance(value, str) else value
        if not (isinstance(table, dict) and isinstance(given := table.get("source"), NamedFrame)):
            return validate(table)
        settings = validate(table | {"source": f"dataframe://{given.name}"})
        settings._frame = given.frame
        return settings

    @field_serializer("source", "is_a")
    def _redact_query(self, url: str | None) -> str | None:
        return url and redact_url(url)

    @property
    def data(self) -> Any:
        """What to list: the DataFrame if one was given, or else ``source``."""
        return self.source if self._frame is None else self._frame


class ImageSettings(Table):
    """What happens to an image before any descriptor sees it."""

    max_side: Annotated[int, Field(ge=32, le=10**9)] = 1024
    """Larger images are shrunk to this many pixels along their longer side."""
    mirror: bool = False
    """Add classifiers that learn from, and score, each image and its mirror image."""
    turn: bool | None = None
    """Also encode each image rotated 5° each way. By default, only for ``histograms.jitter``."""
    store_descriptors: bool = False
    """Keep every image's descriptors, so that another vocabulary needs no extraction."""


class SampleSettings(Table):
    """The descriptors that vocabularies are fitted on."""

    sources: Names = ()
    """The training sources to sample equally. By default, all of them."""
    images: Count = 2048
    """How many images to sample."""
    descriptors: Count = 1_000_000
    """How many descriptors to sample from them, for each channel."""


class VocabularySettings(Table):
    """PCA and the Gaussian mixture."""

    dimensions: Annotated[int, Field(ge=3, le=1024)] = 64
    """Values per descriptor after PCA, the position included."""
    gaussians: Annotated[int, Field(ge=1, le=8192)] = 256
    """K."""
    xy: bool = False
    """Append each patch's position to its descriptor."""
    variance_floor: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The minimum variance of a Gaussian, as a fraction of the sample's."""


class FisherSettings(Table):
    """How a vector is pooled, normalised and stored."""

    pyramid: Names = ("1x1", "3x1", "2x2")
    """Grids of regions, each as rows x columns. ``["1x1"]`` is no pyramid."""
    power: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The exponent of the power normalisation. 1 turns it off."""
    per_gaussian: Fraction = 0.0
    """Each Gaussian's block is divided by its length to this power. 0 turns it off."""
    l2: bool = True
    """Scale each region to unit length."""
    codes: Codes | None = None
    """The stored type. By default 4bit, or float16 unless both normalisations are on."""

    @field_validator("pyramid")
    @classmethod
    def _check_pyramid(cls, grids: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"{rows}x{columns}" for rows, columns in Pyramid.parse(grids).grids)

    @property
    def stored_as(self) -> Codes:
        """The code type. 4-bit codes are accurate only after both normalisations."""
        return self.codes or ("4bit" if self.l2 and self.power <= 0.5 else "float16")


class WordSettings(Table):
    """The visual words of a channel that is encoded as ``words``."""

    count: Annotated[int, Field(ge=2, le=1024)] = 300
    """V: the centres of k-means, after the vocabulary's PCA."""
    neighbours: Annotated[int, Field(ge=1, le=8)] = 1
    """How many of its nearest words a descriptor is shared between."""


class ChannelSettings(Table):
    """A descriptor with its own vocabulary, vectors and classifiers.

    Any other key is a setting of the descriptor.
    """

    model_config = ConfigDict(extra="allow")

    descriptor: str
    """A built-in descriptor or a ``module:Class`` path. By default, the channel's name."""
    vocabulary: VocabularySettings = VocabularySettings()
    fisher: FisherSettings = FisherSettings()
    words: WordSettings = WordSettings()
    encoding: Literal["fisher", "pooled", "words", "bins"] | None = None
    """Fisher vectors; the descriptors ``pooled`` into their mean, with no vocabulary; or a map of
    visual ``words``, or of the descriptor's own ``bins``, for the histogram classifiers. By
    default, what the descriptor is meant for."""

    @model_validator(mode="after")
    def _check_descriptor(self) -> Self:
        self.build_descriptor()
        if self.encoded_as == "bins" and self.description.get("bins") not in range(1, 1025):
            raise ValueError("encoding = 'bins' needs a descriptor with from 1 to 1024 bins")
        regions = sum(rows * columns for rows, columns in Pyramid.parse(self.fisher.pyramid).grids)
        length = 2 * self.vocabulary.gaussians * self.vocabulary.dimensions * regions
        if self.encoded_as == "fisher" and length > _MAX_VECTOR_LENGTH:
            raise ValueError(
                f"a vector would have {length:,} values, and the limit is {_MAX_VECTOR_LENGTH:,}; "
                "lower vocabulary.gaussians or vocabulary.dimensions, or shorten fisher.pyramid"
            )
        return self

    def build_descriptor(self) -> Descriptor:
        return descriptors.build_descriptor(self.descriptor, self.model_extra or {})

    @cached_property
    def encoded_as(self) -> str:
        """Cached on validation, since workers cannot import a descriptor defined in a script."""
        return self.encoding or getattr(self.build_descriptor(), "ENCODING", "fisher")

    @property
    def has_vocabulary(self) -> bool:
        return self.encoded_as in ("fisher", "words")

    @property
    def is_histogram(self) -> bool:
        return self.encoded_as in ("words", "bins")

    @property
    def description(self) -> dict[str, Any]:
        """The descriptor's name and every one of its settings, defaults included."""
        return descriptors.serialise_descriptor(self.build_descriptor())


class ClassifierSettings(Table):
    """The linear classifiers."""

    loss: Loss = "hinge"
    """``hinge`` gives SVMs."""
    rule: Rule = "dual"
    """``primal`` is the paper's SGD. ``dual`` reaches the same optimum in fewer passes."""
    c: LossWeight | None = None
    """The weight of the loss against the regulariser. By default, chosen on held-out images."""
    partitions: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many tasks share a pass over a source. By default, it follows the images and workers."""


class HistogramSettings(Table):
    """The one classifier that reads all the channels of words or bins (Bosch et al. 2007)."""

    classifier: Literal["svm", "forest"] = "svm"
    """The multi-kernel ``svm``, or a ``forest`` of trees or ferns."""
    levels: Annotated[int, Field(ge=0, le=3)] = 3
    """L: the pyramid's finest grid has 2^L cells along each side."""
    regions: Annotated[int, Field(ge=0, le=32)] = 0
    """s: train on the region of each image that best matches this many others. 0 is off."""
    tightness: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """How much smaller regions are favoured. 0.1 suits small objects in clutter, and only those."""
    jitter: Annotated[int, Field(ge=0, le=100)] = 0
    """Also train on this many shifted, scaled and rotated copies of each region."""
    windows: Annotated[int, Field(ge=0, le=6)] | None = None
    """Sizes of test window: 0 is the whole image, 1 also trims it, and each more slides a smaller
    one. By default 1, or 3 with regions."""

    @property
    def scales(self) -> int:
        return (3 if self.regions else 1) if self.windows is None else self.windows


class SvmSettings(Table):
    """The multi-kernel SVM."""

    c: LossWeight = 100.0
    """The weight of the loss against the regulariser."""
    learn_weights: bool = True
    """Learn each class's channel and level weights by cross-validation."""


class ForestSettings(Table):
    """Random forests and ferns."""

    ferns: bool = False
    """Grow ferns in place of trees."""
    tests: Literal["random", "entropy", "learned"] = "entropy"
    """Node tests: ``random``, the best of many by ``entropy``, or from ``learned`` directions."""
    size: Annotated[int, Field(ge=1, le=10_000)] = 100
    """How many trees or ferns."""
    depth: Annotated[int, Field(ge=1, le=62)] = 20
    """D, the depth of a tree, or S, the tests in a fern."""
    features: Count | None = None
    """How many bins a random direction weighs. By default, a random number of them."""
    merge: Literal["tests", "forests"] = "tests"
    """Merge channels by letting all ``tests`` draw one, or by growing ``forests`` of one each."""
    multiply: bool = False
    """Multiply the posteriors of the trees or ferns, where the paper averages them."""

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        if self.features and self.tests == "learned":
            raise ValueError("learned tests weigh every bin; drop features, or change tests")
        return self


class FusionSettings(Table):
    """How scores are combined."""

    standardise: bool = True
    """Put classes and channels on one scale, using held-out images. False averages raw scores."""


class AuditSettings(Table):
    """Which training images are left out."""

    leaks: Literal["remove", "list", "off"] = "remove"
    """Copies of test images: ``remove`` and list them, only ``list`` them, or do not look."""
    duplicates: bool = True
    """Keep copies in one split, and leave out placeholders and copies whose labels conflict."""
    most_copies: Count = 7
    """An image is a placeholder if it has more than this many times the usual number of copies."""


class StudySettings(Table):
    """Studies that need further training. Curves and equal sizes default to small runs only."""

    labels: bool | None = None
    """Look for outliers, and for wrong labels among all images. By default, unless the run has
    only histogram channels. False checks only the held-out images."""
    curves: bool | None = None
    """Draw each source's learning curve."""
    equal_size: bool | None = None
    """Compare the sources on as many images of the same classes."""
    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    """Do the whole run under this many seeds, so that intervals cover the training's own noise."""


def _split_baseline(value: Any) -> Any:
    names = re.split("[+,]", str(value)) if isinstance(value, str | int) else value
    is_list = isinstance(names, list | tuple)
    return sorted({str(name).strip() for name in names}) if is_list else value


class Settings(Table):
    """A whole experiment."""

    preset: str = "default"
    """The settings to start from."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random seed of samples, splits and the order of steps."""
    train: dict[Name, SourceSettings] = {}
    """The sources to train on, by name."""
    val: SourceSettings | None = None
    """Labelled images like the test set's, to calibrate and weigh the sources."""
    test: SourceSettings | None = None
    """The images that results are measured on."""
    negatives: SourceSettings | None = None
    """Negatives to add to every source: a training source's name, or a path with a slash in it."""
    baseline: Annotated[tuple[str, ...], BeforeValidator(_split_baseline)] = ()
    """The training sources that you already use. Each other is judged by what it adds to them."""
    decisions: str | None = None
    """A CSV file of images to keep, drop or relabel."""
    storage_options: dict[str, Any] = Field({}, exclude=True, repr=False)
    """Passed to fsspec for URLs. They are never recorded."""
    images: ImageSettings = ImageSettings()
    sample: SampleSettings = SampleSettings()
    channels: dict[Name, ChannelSettings]
    classifier: ClassifierSettings = ClassifierSettings()
    histograms: HistogramSettings = HistogramSettings()
    svm: SvmSettings = SvmSettings()
    forest: ForestSettings = ForestSettings()
    fusion: FusionSettings = FusionSettings()
    audit: AuditSettings = AuditSettings()
    study: StudySettings = StudySettings()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.channels:
            raise ValueError("every channel is switched off; keep at least one")
        defaults = HistogramSettings(), SvmSettings(), ForestSettings()
        if not self.histogram_channels and (self.histograms, self.svm, self.forest) != defaults:
            raise ValueError(
                "histograms, svm and forest need a channel of words or bins; "
                "use the preset bosch or bosch-forest"
            )
        if self.histograms.classifier == "svm" and self.forest != defaults[2]:
            raise ValueError("forest has no effect unless histograms.classifier is 'forest'")
        for name in RESERVED:
            if name in self.train:
                raise ValueError(f"a training source cannot be called {name!r}; rename it")
        if self.negatives and "/" not in self.negatives.source:
            if self.lender not in self.train:
                raise ValueError(
                    f"negatives names {self.lender!r}, which is not a training source; "
                    f"if it is a path, write ./{self.lender}"
                )
            if self.negatives != SourceSettings(source=self.negatives.source):
                raise ValueError(f"give the classes and cap of {self.lender} in its own table")
        for name in self.sample.sources:
            if name not in self.train:
                raise ValueError(f"sample.sources names {name!r}, which is not a training source")
        return self

    @model_validator(mode="after")
    def _check_baseline(self) -> Self:
        if not self.baseline:
            return self
        if unknown := [name for name in self.baseline if name not in self.train]:
            raise ValueError(
                f"baseline names {unknown[0]!r}, which is not a training source; "
                f"choose from: {', '.join(self.train)}"
            )
        if len(self.baseline) == len(self.train):
            raise ValueError("baseline names every training source; add another to judge")
        if len(self.histogram_channels) == len(self.channels):
            raise ValueError("baseline needs vectors; use the preset default, paper, best or deep")
        return self

    @property
    def lender(self) -> str | None:
        """The name of the corpus that supplies the shared negatives."""
        if self.negatives is None:
            return None
        return "negatives" if "/" in self.negatives.source else self.negatives.source

    @property
    def corpora(self) -> dict[str, SourceSettings]:
        """Every source by name. The test set is first, so its spelling of a class prevails."""
        pool = self.negatives if self.lender == "negatives" else None
        named = {"test": self.test, "val": self.val, **self.train, "negatives": pool}
        return {name: source for name, source in named.items() if source}

    @property
    def views(self) -> tuple[str, ...]:
        """The views of an image that each have a row of vectors."""
        turn = self.histograms.jitter > 0 if self.images.turn is None else self.images.turn
        return ("whole",) + ("mirrored",) * self.images.mirror + tuple(ROTATIONS) * turn

    @property
    def histogram_channels(self) -> tuple[str, ...]:
        """The channels that the one histogram classifier reads. Each other has a linear one."""
        return tuple(sorted(name for name, each in self.channels.items() if each.is_histogram))


CHANNEL_TABLES = ("vocabulary", "fisher", "words")
"""Tables that an experiment may also give at its top level, for all channels."""
