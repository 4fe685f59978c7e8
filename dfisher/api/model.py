"""A trained model: all that prediction needs, and nothing else of its run."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Self

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy from distributed import Client

from dfisher.comparison.selection import DefaultModel
from dfisher.config.descriptors import validate_imported
from dfisher.config.settings import ChannelSettings, Settings
from dfisher.errors import DfisherError
from dfisher.execution.dask_executor import ClusterOptions
from dfisher.features.embeddings import Embeddings
from dfisher.features.encoders import build_encoder
from dfisher.features.reading import Channels, ChunkReader
from dfisher.features.vocabulary import Vocabulary
from dfisher.learners.ensemble import Ensemble
from dfisher.learners.protocol import EncodedChunk
from dfisher.learners.scoring import align_class_columns
from dfisher.maths.histograms.windows import ROTATIONS
from dfisher.maths.statistics.calibration import Calibration
from dfisher.maths.statistics.fusion import Fusion
from dfisher.report.predictions import WINDOW_COLUMNS, tabulate_labels, tabulate_scores
from dfisher.sources.unlabelled import Images
from dfisher.stages.prediction import ChunkScorer
from dfisher.storage.artifacts import Arrays
from dfisher.storage.csv_files import write_csv
from dfisher.storage.filesystems import StorageOptions, normalise_url
from dfisher.storage.publishing import RUN_MODEL, OutputFiles
from dfisher.storage.records import MODEL, RUN, read_record, validate_output_directory, write_record
from dfisher.storage.store import Store
lazy from dfisher.learners.heat_maps import HeatMap, compute_heat_map, fuse_class_weights
lazy from dfisher.sources.loading import load_image

type Using = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Model:
    """Scores images. Get one from :meth:`load`, or from a run."""

    store: Store
    settings: Settings = field(repr=False)
    vocabularies: Mapping[str, Vocabulary] = field(repr=False)
    sources: Mapping[str, Ensemble] = field(repr=False)
    fusion: Fusion = field(repr=False)
    fused_classes: tuple[str, ...] = field(repr=False)
    """The columns of ``fusion``, among them test classes that no source has."""
    default: DefaultModel | None = field(default=None, repr=False)
    """What is used without ``using``. In a model of release 0.1.0, None: all sources are fused."""

    @classmethod
    def load(cls, url: str | os.PathLike[str], storage_options: StorageOptions = None) -> Self:
        """Open the model of a run, or an exported one.

        This imports no module that the model names: first import those of your own descriptors.
        """
        directory = Store(normalise_url(url), storage_options)
        for store in directory, directory / "model":
            if saved := read_record(store, MODEL):
                break
        else:
            if read_record(directory, RUN):
                raise DfisherError(
                    f"The run {directory.url} is not finished. Run its command again."
                )
            raise DfisherError(f"{directory.url} is neither a run nor a model. Check the path.")
        if store is not directory:
            OutputFiles.load(directory).read(RUN_MODEL)  # refuses another command's model
        try:
            for channel in saved["settings"]["channels"].values():
                validate_imported(str(channel["descriptor"]))
            settings = Settings(**saved["settings"])
        except ValueError as error:
            raise DfisherError(f"The model in {store.url} cannot be used here: {error}") from None
        model = cls(
            store,
            settings,
            {
                name: Vocabulary.load(store, artifact)
                for name, artifact in saved["vocabularies"].items()
            },
            {name: Ensemble.from_json(source) for name, source in saved["sources"].items()},
            Fusion.from_json(saved["fusion"]),
            tuple(saved["classes"]),
            DefaultModel.from_json(saved["default"]) if saved.get("default") else None,
        )
        for artifact in model.pieces:
            store.resolve_name(artifact)  # refuses a name outside the model, before any use
        return model

    def save(self, url: str | os.PathLike[str], storage_options: StorageOptions = None) -> None:
        """Copy the model to a directory of its own."""
        target = Store(normalise_url(url), storage_options or self.store.options)
        validate_output_directory(target, MODEL)
        if target.read_file(MODEL) is None:  # The record lets an interrupted copy be repeated.
            write_record(target, MODEL, self.to_json())
        for artifact in self.pieces:
            if not target.is_complete(artifact):
                target.write(
                    artifact, self.store.read(artifact), **self.store.read_metadata(artifact)
                )
        write_record(target, MODEL, self.to_json())  # Until now, an earlier model stays usable.

    @property
    def pieces(self) -> list[str]:
        """The names of all that the model stores."""
        vocabularies = [vocabulary.name for vocabulary in self.vocabularies.values()]
        return vocabularies + [*source.pieces for source in self.sources.values()]

    @property
    def thresholds(self) -> pd.Series | None:
        """The probability from which each class is predicted, if an image may have several."""
        thresholds = self._get_calibration(None).thresholds
        return None if thresholds is None else pd.Series(thresholds, self.classes())

    def classes(self, using: Using = None) -> list[str]:
        """The classes that ``using`` can score: the columns of a prediction."""
        return list(
            compress(self.fused_classes, self._resolve_fusion(using).get_weights().any(axis=0))
        )

    def predict(
        self,
        source: Images,
        *,
        using: Using = None,
        client: Client | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        progress: bool = False,
        windows: bool = False,
    ) -> pd.DataFrame:
        """Score the images of any source: a row for each, by its path, and a column for each class.

        ``source`` may also be a list of paths, Pillow images or arrays, which keeps its order.
        ``using`` names sources to fuse, as a list or as ``"a+b"``, in place of the default model.
        An unreadable image has NaN scores. Few images are scored here, and many on a cluster.
        ``windows`` adds four columns: the winning window of each image's top class.
        """
        columns, cluster = (
            self._list_columns(using, windows),
            ClusterOptions(client, scheduler, workers),
        )
        names, scores = zip(
            *self._build_scorer(using, windows).score_source(source, cluster, progress), strict=True
        )
        images = pd.Index([name for chunk in names for name in chunk.to_pylist()], name="image")
        return pd.DataFrame(np.concatenate(scores), images, columns)

    def predict_proba(self, source: Images, **options: Any) -> pd.DataFrame:
        """As :meth:`predict`, with calibrated probabilities."""
        calibration, scores = (
            self._get_calibration(options.get("using")),
            self.predict(source, **options),
        )
        probabilities = calibration.compute_probabilities(scores[self.classes()].to_numpy())
        return pd.DataFrame(probabilities, scores.index, self.classes())

    def predict_labels(self, source: Images, top_k: int = 1, **options: Any) -> pd.DataFrame:
        """Each image's likeliest classes: ``label``, ``probability``, ``label_2`` and so on.

        A multi-label model lists only the classes that reach their :attr:`thresholds`.
        """
        rank = self._build_ranker(options.get("using"), top_k)
        scores = self.predict(source, **options)
        return rank(scores.to_numpy()).to_pandas().set_index(scores.index)

    def predict_to_csv(
        self,
        source: Images,
        out: str | os.PathLike[str],
        *,
        using: Using = None,
        client: Client | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        progress: bool = False,
        windows: bool = False,
        top_k: int | None = None,
    ) -> None:
        """As :meth:`predict`, or with ``top_k`` as :meth:`predict_labels`, in bounded memory."""
        if isinstance(source, str | os.PathLike) and normalise_url(source) == normalise_url(out):
            raise DfisherError(f"Writing to {out} would overwrite the source. Name another file.")
        columns = self._list_columns(using, windows)
        tabulate = (
            partial(tabulate_scores, columns) if top_k is None else self._build_ranker(using, top_k)
        )
        cluster = ClusterOptions(client, scheduler, workers)
        chunks = self._build_scorer(using, windows).score_source(source, cluster, progress)
        tables = (tabulate(scores).add_column(0, "image", names) for names, scores in chunks)
        write_csv(out, tables, self.store.options)

    def score(self, pixels: Iterable[Any], using: Using = None) -> np.ndarray:
        """The scores (images, classes) of arrays, Pillow images or paths, without a cluster."""
        parts = self._build_scorer(using, windows=False).score_sequence(pixels)
        return np.concatenate(parts or [np.empty((0, len(self.classes(using))), np.float32)])

    def replace_embeddings(
        self, embeddings: Embeddings | str | os.PathLike[str], channel: str | None = None
    ) -> Self:
        """This model, with a channel's precomputed ``embeddings`` read from another file."""
        channels = self.settings.channels
        names = [name for name, each in channels.items() if each.descriptor == "embeddings"]
        if (channel := channel or (names[0] if len(names) == 1 else None)) not in names:
            raise DfisherError(
                f"channel must be one of the model's channels of embeddings, {names}, "
                f"got {channel!r}."
            )
        if isinstance(embeddings, str | os.PathLike):
            embeddings = Embeddings(file=os.fspath(embeddings))
        if not isinstance(embeddings, Embeddings):
            raise DfisherError(
                "embeddings must be a file, or the result of dfisher.Embeddings.write, "
                f"got {type(embeddings).__name__}."
            )
        if embeddings.length != (length := channels[channel].description["length"]):
            raise DfisherError(
                f"The vectors in {embeddings.file} have {embeddings.length} values, and {channel} "
                f"was trained on {length}. Compute them with the same network."
            )
        changed = ChannelSettings(**channels[channel].model_dump() | asdict(embeddings))
        settings = self.settings.model_copy(update={"channels": channels | {channel: changed}})
        return replace(self, settings=settings)

    def heat_map(self, image: Any, name: str, using: Using = None) -> HeatMap:
        """What each part of an image, given as a path or as pixels, adds to a class's score."""
        if name not in (classes := self.classes(using)):
            close = difflib.get_close_matches(str(name), classes, 5, cutoff=0)
            raise DfisherError(f"There is no class {name!r}. The nearest: {', '.join(close)}.")
        fusion, column = self._resolve_fusion(using), self.fused_classes.index(name)
        sources = {source: self.sources[source] for source in fusion.sources}
        weights = fuse_class_weights(self.store, sources, fusion, name, column)
        decoded = load_image(image, self.settings.images.max_side, self.store.options)
        return compute_heat_map(weights, decoded, self.channels, self.settings.views)

    @cached_property
    def reader(self) -> ChunkReader:
        """Opens images as the run did."""
        return ChunkReader(self.store.options, self.settings.images.max_side, self.settings.views)

    @cached_property
    def channels(self) -> Channels:
        """Each channel's descriptor and encoder."""
        return {
            name: (channel.build_descriptor(), build_encoder(channel, self.vocabularies.get(name)))
            for name, channel in self.settings.channels.items()
        }

    def _build_scorer(self, using: Using, windows: bool) -> ChunkScorer:
        score = partial(self._score_vectors, fusion=self._resolve_fusion(using), windows=windows)
        return ChunkScorer(self.reader, self.channels, score, f"{self.store.url}/{MODEL}")

    def _score_vectors(
        self, vectors: Mapping[str, Arrays], fusion: Fusion, windows: bool = False
    ) -> np.ndarray:
        """Return the fused scores, and then optionally the window of each image's top class."""
        sources, classes = (
            {n: self.sources[n] for n in fusion.sources},
            self.classes(fusion.sources),
        )
        chunk = EncodedChunk(vectors, self.settings.views)
        found = {n: each.predict(self.store, chunk) for n, each in sources.items()}
        aligned = {
            name: align_class_columns(found[name].scores, each.classes, self.fused_classes)
            for name, each in sources.items()
        }
        scores = fusion.fuse(aligned)[:, np.isin(self.fused_classes, classes)]
        if not windows:
            return scores
        boxes = np.empty((*scores.shape, 4), np.float32)
        for name in reversed(sources):  # The first source that has a class supplies its window.
            boxes[:, np.isin(classes, sources[name].classes)] = found[name].windows
        return np.hstack([scores, boxes[np.arange(len(scores)), scores.argmax(axis=1)]])

    def _list_columns(self, using: Using, windows: bool) -> list[str]:
        if windows and not self.settings.histogram_channels:
            raise DfisherError(
                "This model scores whole images, so it has no windows. "
                "Train one with the preset bosch or bosch-forest."
            )
        return self.classes(using) + list(WINDOW_COLUMNS) * windows

    def _resolve_fusion(self, using: Using) -> Fusion:
        names = [name.strip() for name in using.split("+")] if isinstance(using, str) else using
        if self.default and (not names or "+".join(names) == self.default.name):
            return self.default.fusion
        return self.fusion.restrict_sources(names)

    def _get_calibration(self, using: Using) -> Calibration:
        if not self.default:
            raise DfisherError(
                "This model was stored by dfisher 0.1.0, and has no probabilities. Repeat its "
                "`dfisher run` command to calibrate it, and then any `dfisher export`."
            )
        if self._resolve_fusion(using).sources != self.default.fusion.sources:
            raise DfisherError(
                f"Only the default model ({self.default.name}) has probabilities: omit `using`."
            )
        if not self.default.calibration:
            raise DfisherError(
                "This model has no probabilities, because no image could be held out to calibrate "
                "it. Train on at least two images of a class, or give --val."
            )
        return self.default.calibration

    def _build_ranker(self, using: Using, top_k: int) -> Callable[[np.ndarray], pa.Table]:
        if top_k < 1:
            raise DfisherError(f"top_k must be at least 1, got {top_k}.")
        return partial(tabulate_labels, self.classes(), self._get_calibration(using), top_k)

    def to_json(self) -> dict[str, Any]:
        """Return the content of ``model.json``."""
        channels = {
            name: channel.model_dump(mode="json") | channel.description
            for name, channel in self.settings.channels.items()
        }
        images = self.settings.images.model_dump(mode="json", exclude={"store_descriptors"})
        images["turn"] = ROTATIONS.keys() <= set(self.settings.views)
        return {
            "settings": {"preset": self.settings.preset, "images": images, "channels": channels},
            "vocabularies": {name: each.name for name, each in self.vocabularies.items()},
            "sources": {name: source.to_json() for name, source in self.sources.items()},
            "classes": self.fused_classes,
            "fusion": self.fusion.to_json(),
            "default": self.default and self.default.to_json(),
        }
