"""What lies over the pictures of a class: the saved model's heat maps, or its windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from dfisher.comparison.outputs import TrainingOutputs
from dfisher.errors import BadImageError
from dfisher.execution.context import CacheKey
from dfisher.features.reading import Channels, ChunkReader
from dfisher.learners.ensemble import Ensemble
from dfisher.learners.heat_maps import compute_heat_map, fuse_class_weights
from dfisher.learners.protocol import ClassWeights
from dfisher.maths.statistics.fusion import Fusion
from dfisher.report.class_exhibits import DETAILED_CLASS_COUNT
from dfisher.report.contents import ClassExhibit, Photo
from dfisher.report.thumbnails import fingerprint_listing, select_listing
from dfisher.sources.decoding import DecodedImage
from dfisher.sources.loading import load_listed_images
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store

_HEAT_MAP_SIDE = 24  # The browser enlarges them smoothly.


def add_heat_maps(
    outputs: TrainingOutputs, channels: Channels, fusion: Fusion, exhibits: Sequence[ClassExhibit]
) -> list[ClassExhibit]:
    """Return ``exhibits`` with heat maps of ``fusion`` on the first classes' photos."""
    context, settings, label = outputs.context, outputs.context.settings, "Drawing heat maps"
    ensembles = {name: outputs.trained[name].model for name in fusion.sources}
    listings = {
        each.name: select_listing(outputs.table, {photo.image for photo in each.photos})
        for each in exhibits[:DETAILED_CLASS_COUNT]
    }
    items = [(name, outputs.classes.index(name), listing) for name, listing in listings.items()]
    reader = ChunkReader(settings.storage_options, settings.images.max_side, settings.views)
    task = _DrawHeatMaps(context.models, ensembles, fusion, reader, channels)
    images = [(name, fingerprint_listing(listing)) for name, listing in listings.items()]
    models = {name: model.to_json() for name, model in ensembles.items()}
    key = CacheKey("overlays", {"inputs": compute_fingerprint(images, models, fusion.to_json())})
    pngs = context.cache_files(
        label, key, lambda: [*each for each in context.map_tasks(label, task, items)]
    )
    keys = [(name, path) for name in listings for path in listings[name]["image"].to_pylist()]
    return _update_photos(exhibits, "heat_map", dict(zip(keys, pngs, strict=True)))


def add_windows(
    outputs: TrainingOutputs, members: Sequence[str], exhibits: Sequence[ClassExhibit]
) -> list[ClassExhibit]:
    """Return ``exhibits`` with the test images' windows, by the first member with each class."""
    test = outputs.table.select_sources("test")
    paths = outputs.table.get_paths(np.flatnonzero(test)).to_pylist()
    index_of = {path: index for index, path in enumerate(paths)}
    found: dict[tuple[str, str], object] = {}
    for member in reversed(members):
        classes = outputs.trained[member].model.classes
        if (windows := outputs.predict(member, test).windows) is not None:
            found |= {
                (name, photo.image): windows[index_of[photo.image], classes.index(name)].tolist()
                for name, photos in ((each.name, each.photos) for each in exhibits)
                if name in classes
                for photo in photos
            }
    return _update_photos(exhibits, "window", found)


def _update_photos(
    exhibits: Sequence[ClassExhibit], field: str, values: Mapping[tuple[str, str], Any]
) -> list[ClassExhibit]:
    """Set ``field`` of each photo whose class and path are in ``values``."""

    def update_photo(name: str, photo: Photo) -> Photo:
        value = values.get((name, photo.image))
        return replace(photo, **{field: value}) if value else photo

    return [
        each._replace(photos=[update_photo(each.name, photo) for photo in each.photos])
        for each in exhibits
    ]


@dataclass(frozen=True)
class _DrawHeatMaps:
    models: Store
    ensembles: Mapping[str, Ensemble]
    fusion: Fusion
    reader: ChunkReader
    channels: Channels

    def __call__(self, item: tuple[str, int, pa.Table]) -> list[bytes]:
        (name, column, listing), reader, pngs = item, self.reader, []
        weights = fuse_class_weights(self.models, self.ensembles, self.fusion, name, column)
        for image in load_listed_images(listing, reader.max_side, reader.storage_options):
            pngs.append(self._draw_heat_map(weights, image) if image else b"")
        return pngs

    def _draw_heat_map(self, weights: ClassWeights, image: DecodedImage) -> bytes:
        try:
            heat_map = compute_heat_map(weights, image, self.channels, self.reader.views)
        except BadImageError:  # 0.1.0 stored vectors for images without descriptors.
            return b""
        bgra = cv2.cvtColor(heat_map.colours(_HEAT_MAP_SIDE), cv2.COLOR_RGBA2BGRA)
        return cv2.imencode(".png", bgra)[1].tobytes()
