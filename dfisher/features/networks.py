"""Learned local descriptors: the patch or convolutional features of a pretrained network."""

import hashlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from textwrap import shorten

import cv2
import numpy as np
import xxhash
lazy from huggingface_hub import snapshot_download

from dfisher.errors import DfisherError
from dfisher.maths.descriptors.protocol import Descriptor, Descriptors, Image
lazy from dfisher.features.backbones import (
    Backbone,
    TokenLayout,
    limit_torch_threads,
    load_backbone,
)

_FILES = ["config.json", "preprocessor_config.json", "*.safetensors", "*.safetensors.index.json"]
_LOAD_LOCK = threading.Lock()  # The threads of one worker share one copy of a network.


@dataclass(frozen=True, kw_only=True)
class Network:
    """One float16 descriptor for any class token, then one for each position of a feature map."""

    network: str = "facebook/dinov2-small"
    """A transformers or timm model on the Hugging Face hub, or a directory in that format."""
    revision: str = ""
    """A commit or tag on the hub. For a directory, this becomes the checksum of its files."""
    size: int = 0
    """Each image is resized to a square with this side, without cropping.

    The default, 0, is a timm model's own input size, and becomes 224 for a transformers model.
    """
    layer: int = -1
    """The block or stage to read. 1 is the first, and −1 the network's output."""
    half: bool = True
    """Compute in bfloat16 where the processor has it."""

    def __post_init__(self) -> None:
        if self.size and not 32 <= self.size <= 2048:
            raise ValueError(f"size must be from 32 to 2048, got {self.size}")
        if (directory := Path(self.network).expanduser()).is_dir():
            checksum = _hash_directory(directory)  # Part of the cache key, like every field.
            if self.revision not in ("", checksum):
                raise ValueError(
                    f"the network in {directory} is no longer revision {self.revision}; "
                    "restore the earlier files, or train again"
                )
            object.__setattr__(self, "network", str(directory.absolute()))
            object.__setattr__(self, "revision", checksum)
        if not (self.size or self._is_timm):
            object.__setattr__(self, "size", 224)

    @property
    def _is_timm(self) -> bool:
        if (directory := Path(self.network)).is_dir():
            return not (directory / "preprocessor_config.json").exists()
        return self.network.startswith("timm/")

    @property
    def ENCODING(self) -> str:
        """A timm network is usually there to judge sources, which needs only pooled features."""
        return "pooled" if self._is_timm else "fisher"

    @property
    def batch_size(self) -> int:
        """The number of images that ``describe`` should receive at once on this machine."""
        return self._get_backbone().batch_size

    def describe(self, images: Sequence[Image]) -> Iterator[Descriptors]:
        """Pass the images through the network as one batch, on as many threads as OpenCV has."""
        backbone = self._get_backbone()
        pixels = [_resize_on_host(image.rgb, backbone) for image in images]
        with limit_torch_threads(cv2.getNumThreads()):
            tokens = backbone.extract_tokens(pixels)
        return map(Descriptors, tokens, repeat(_compute_patches(backbone.layout)))

    def _get_backbone(self) -> Backbone:
        with _LOAD_LOCK:
            return _load_backbone(self)


def has_network(descriptors: Iterable[Descriptor]) -> bool:
    """Whether any of ``descriptors`` would use an accelerator."""
    return any(isinstance(descriptor, Network) for descriptor in descriptors)


@lru_cache(maxsize=4)
def _load_backbone(network: Network) -> Backbone:
    try:
        with limit_torch_threads(cv2.getNumThreads()):
            return load_backbone(_fetch_files(network), network.size, network.layer, network.half)
    except ImportError as error:
        raise DfisherError(
            f"Learned descriptors need {error.name}, which comes with the extra 'deep'. "
            'In the dfisher directory, here and on every worker, run: pip install ".[deep]"'
        ) from None
    except Exception as error:  # The hub, its transport and each file format raise their own types.
        cause = shorten(str(error), 300) or type(error).__name__
        raise DfisherError(
            f"Cannot load the network {network.network}: {cause}\n"
            "Give an image encoder's name on the Hugging Face hub, such as timm/resnet50.a1_in1k, "
            "or a directory that every worker can read, with config.json, a matching "
            "model.safetensors and, for a transformers model, preprocessor_config.json."
        ) from None


def _fetch_files(network: Network) -> Path:
    if Path(name := network.network).is_dir():
        return Path(name)
    if Path(name).is_absolute() or name.startswith((".", "~")):
        raise FileNotFoundError("no such directory")
    return Path(snapshot_download(name, revision=network.revision or None, allow_patterns=_FILES))


def _hash_directory(directory: Path) -> str:
    files = sorted({*directory.glob(pattern) for pattern in _FILES})
    digests = (_hash_file(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return xxhash.xxh3_64_hexdigest(b"".join(digests))


@lru_cache(maxsize=64)
def _hash_file(file: Path, *_cache_key: int) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).digest()  # type: ignore[arg-type]


def _resize_on_host(pixels: np.ndarray, backbone: Backbone) -> np.ndarray:
    """Resize to the input size, unless the backbone can: that takes as long as decoding."""
    size, (shorter, longer) = backbone.preprocessing.size, sorted(pixels.shape[:2])
    if size <= shorter and longer <= backbone.max_side:
        return pixels
    method = cv2.INTER_AREA if shorter >= size else cv2.INTER_CUBIC
    return cv2.resize(pixels, (size, size), interpolation=method)


def _compute_patches(layout: TokenLayout) -> np.ndarray:
    """Return each token's patch (T, 4). The patch of a class token is the whole image."""
    side = layout.side
    y, x = (np.indices((side, side)).reshape(2, -1) + 0.5) / side
    patches = np.stack(np.broadcast_arrays(x, y, 1 / side, 1 / side), axis=1).astype(np.float32)
    return np.insert(patches, 0, [0.5, 0.5, 1, 1], axis=0) if layout.has_class_token else patches
