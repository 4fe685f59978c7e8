"""Pretrained networks, each with its own preprocessing and token layout.

GPU hosts often have an older Python, so this module runs on 3.12 and imports nothing from dfisher.
Each model library takes seconds to import, and is imported only by the class that needs it.
"""

import inspect
import json
import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

_CPU_BATCH_SIZE = 8
_ACCELERATOR_BATCH_PIXELS = 64 * 224**2
_MAX_BATCH_SIZE = 128
_MAX_DOWNSCALE = 2.5  # A batch is padded to its largest image, so this bounds its memory.

_PREFIX_PARAMETER = re.compile(r"(cls|class|register|distillation)_(tokens?|embedding)$")
_SUPPORTED_PREPROCESSOR = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "rescale_offset": False,
    "do_flip_channel_order": False,
    "include_top": False,  # EfficientNet's second division by image_std
}


class Preprocessing(NamedTuple):
    """Input is RGB, ``size`` pixels square, scaled to [0, 1] and then standardised."""

    size: int
    mean: list[float]
    std: list[float]


class TokenLayout(NamedTuple):
    """``prefix_count`` class and register tokens, then ``side``² patches in row-major order."""

    side: int
    prefix_count: int = 0
    has_class_token: bool = False


class Backbone(ABC):
    """One layer of a network, by default on the accelerator if there is one.

    Raises ``ValueError`` for a network whose output would not describe the image's patches.
    """

    def __init__(
        self, directory: Path, size: int, layer: int, half: bool, device: str | None = None
    ) -> None:
        self.layer = layer
        self.device = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
        self.dtype = torch.bfloat16 if half and _has_bfloat16(self.device) else torch.float32
        model, self.preprocessing = self._load_model(directory, size)
        self.model = model.eval().to(self.device)
        size, mean, std = self.preprocessing
        self._mean = torch.tensor(mean, device=self.device) * 255
        self._std = torch.tensor(std, device=self.device) * 255

        on_cpu, capacity = self.device.type == "cpu", math.ceil(_ACCELERATOR_BATCH_PIXELS / size**2)
        self.batch_size = _CPU_BATCH_SIZE if on_cpu else min(capacity, _MAX_BATCH_SIZE)
        self.max_side = size if on_cpu else int(_MAX_DOWNSCALE * size)
        # One batch at a time bounds the accelerator's memory, however many threads decode.
        self._device_lock = nullcontext() if on_cpu else threading.Lock()
        self.layout = self._probe_layout()

    @torch.inference_mode()
    def extract_tokens(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return float16 (N, T, D): each image's class token, if any, and then its patches.

        Each image is uint8 (height, width, 3), with sides from the input size to ``max_side``.
        """
        _, prefix_count, has_class_token = self.layout
        # With CUDA nothing blocks, so the next thread can queue its batch while this one runs.
        is_cuda = self.device.type == "cuda"
        padded = _pad_images(images, pin_memory=is_cuda)
        with self._device_lock:
            pixels = padded.to(self.device, non_blocking=is_cuda)
            pixels = _resize_by_area(pixels, images, self.preprocessing.size)
            tokens = _flatten_grid(self._run_model(self._normalise_pixels(pixels)))
            if prefix_count > has_class_token:
                tokens = torch.cat([tokens[:, : int(has_class_token)], tokens[:, prefix_count:]], 1)
            tokens = tokens.to(torch.float16).contiguous().to("cpu", non_blocking=is_cuda)
        if is_cuda:
            torch.cuda.synchronize(self.device)
        return tokens.numpy()

    @abstractmethod
    def _load_model(self, directory: Path, size: int) -> tuple[Any, Preprocessing]:
        """Load safetensors weights as ``dtype``, executing no pickle and no repository's code."""

    @abstractmethod
    def _run_model(self, batch: torch.Tensor) -> torch.Tensor:
        """Return the layer's output: a feature map (N, D, side, side), or tokens (N, T, D)."""

    @abstractmethod
    def _list_token_layouts(self, batch: torch.Tensor) -> list[TokenLayout]:
        """Return the layouts that the architecture allows a sequence of tokens to have."""

    def _normalise_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        return ((pixels - self._mean) / self._std).permute(0, 3, 1, 2).to(self.dtype)

    @torch.inference_mode()
    def _probe_layout(self) -> TokenLayout:
        """Validate the output for two copies of one image, and return its layout."""
        size = self.preprocessing.size
        noise = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
        batch = self._normalise_pixels(_pad_images([noise, noise]).to(self.device))
        first, second = self._run_model(batch).float()
        if not first.isfinite().all():
            raise ValueError(self._describe_nan_output())
        if (first - second).norm() > 0.05 * first.norm():
            raise ValueError("its output is random: it masks or shuffles patches, as ViT-MAE does")
        if first.ndim == 3 and first.shape[1] == first.shape[2]:
            return TokenLayout(first.shape[1])
        for layout in self._list_token_layouts(batch[:1]) if first.ndim == 2 else []:
            if layout.prefix_count + layout.side**2 == len(first):
                return layout
        raise ValueError(f"its output, of shape {tuple(first.shape)}, is not a grid of patches")

    def _describe_nan_output(self) -> str:
        names = [name for name, value in self.model.state_dict().items() if value.isnan().any()]
        if not names:
            return "its output is NaN or infinite"
        return f"the checkpoint has no values for {len(names)} tensors, such as {names[0]}"


class TransformersBackbone(Backbone):
    """A vision model of the transformers library."""

    def _load_model(self, directory: Path, size: int) -> tuple[Any, Preprocessing]:
        import transformers

        with _silence_logging(transformers.logging):
            model, report = transformers.AutoModel.from_pretrained(
                directory,
                dtype=self.dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if model.config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder, whose output is not a grid of patches")
        tensors = model.state_dict()
        patterns = {_mask_indices(name) for name in tensors}
        for name in sorted(report["unexpected_keys"]):
            if _mask_indices(name.removeprefix(f"{model.base_model_prefix}.")) in patterns:
                raise ValueError(f"the checkpoint has more blocks than config.json, such as {name}")
        # transformers initialises missing weights at random. Some, such as a pooler's, are never
        # read; as NaN, the others show in the output.
        for name in report["missing_keys"]:
            if tensors[name].is_floating_point():
                tensors[name].fill_(math.nan)
        model = getattr(model, "vision_model", model)
        parameters = inspect.signature(model.forward).parameters
        self._options = dict.fromkeys({"interpolate_pos_encoding"} & parameters.keys(), True)
        return model, _read_preprocessor(directory / "preprocessor_config.json", size or 224)

    def _run_model(self, batch: torch.Tensor) -> torch.Tensor:
        if self.layer == -1:
            return self.model(batch, **self._options).last_hidden_state
        output = self.model(batch, output_hidden_states=True, **self._options)
        # A windowed transformer's hidden_states need not be in row-major order.
        states = output.get("reshaped_hidden_states") or output.hidden_states
        _validate_layer(self.layer, len(states) - 1)
        return states[self.layer]

    def _list_token_layouts(self, batch: torch.Tensor) -> list[TokenLayout]:
        prefix_count = sum(
            parameter.numel() // parameter.shape[-1]
            for name, parameter in self.model.named_parameters()
            if _PREFIX_PARAMETER.search(name)
        )
        # A hierarchical model halves its grid at each stage, and may add a class token in the last.
        patch_size = int(np.max(getattr(self.model.config, "patch_size", 1)))
        return [
            TokenLayout(round_side(self.preprocessing.size / (stride << stage)), count, count > 0)
            for count in (prefix_count, 0)
            for stride in (patch_size, 4)
            for stage in range(5)
            for round_side in (math.floor, math.ceil)
        ]


class TimmBackbone(Backbone):
    """A model of the timm library. With ``size`` 0, it has the input size it was trained at."""

    def _load_model(self, directory: Path, size: int) -> tuple[Any, Preprocessing]:
        import timm

        config = _read_json(directory / "config.json")
        pretrained = config.get("pretrained_cfg", config)
        size = size or pretrained["input_size"][-1]
        weights = load_file(directory / "model.safetensors")
        model = timm.create_model(
            f"local-dir:{directory}",
            pretrained=True,
            pretrained_cfg_overlay={"source": "", "state_dict": weights},
            # With any other number of classes, timm would tolerate missing keys.
            num_classes=config.get("num_classes", pretrained.get("num_classes")),
            img_size=size if pretrained.get("fixed_input_size") else None,
        )
        if self.layer != -1:
            _validate_layer(self.layer, len(model.feature_info), minimum=1)  # type: ignore[arg-type]
        return model.to(self.dtype), Preprocessing(size, pretrained["mean"], pretrained["std"])

    def _run_model(self, batch: torch.Tensor) -> torch.Tensor:
        if self.layer != -1:
            return self._run_to_layer(batch)
        features = self.model.forward_features(batch)
        is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return features.permute(0, 3, 1, 2) if is_channels_last else features

    def _run_to_layer(self, batch: torch.Tensor) -> torch.Tensor:
        """Return a feature map, or tokens if the layer has a prefix."""
        run = self.model.forward_intermediates
        index = self.layer - 1 if self.layer > 0 else self.layer
        options = {"return_prefix_tokens"} & inspect.signature(run).parameters.keys()
        options |= {"stop_early", "intermediates_only"}
        [features] = run(batch, indices=[index], **dict.fromkeys(options, True))
        if isinstance(features, tuple):
            grid, prefix = features
            return torch.cat([prefix, _flatten_grid(grid)], 1)
        return features

    def _list_token_layouts(self, batch: torch.Tensor) -> list[TokenLayout]:
        [grid] = self.model.forward_intermediates(batch, indices=1, intermediates_only=True)
        has_class_token = getattr(self.model, "cls_token", None) is not None
        prefix_count = getattr(self.model, "num_prefix_tokens", int(has_class_token))
        return [TokenLayout(grid.shape[-1], prefix_count, has_class_token)]


def load_backbone(
    directory: Path, size: int, layer: int, half: bool, device: str | None = None
) -> Backbone:
    """Load the network in ``directory`` with the library that wrote its ``config.json``."""
    config = _read_json(directory / "config.json")
    is_timm = "architecture" in config and "model_type" not in config
    return (TimmBackbone if is_timm else TransformersBackbone)(directory, size, layer, half, device)


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Run PyTorch's CPU kernels on at most ``thread_count`` threads."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(min(previous_count, thread_count))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _read_preprocessor(path: Path, size: int) -> Preprocessing:
    config = _read_json(path)
    supported = _SUPPORTED_PREPROCESSOR | ({"do_normalize": True} if "image_mean" in config else {})
    for key, expected in supported.items():
        if config.get(key) is not None and not math.isclose(config[key], expected, rel_tol=1e-3):
            raise ValueError(f"{path.name} has {key}={config[key]}, which is not supported")
    return Preprocessing(size, config.get("image_mean", [0.0]), config.get("image_std", [1.0]))


def _mask_indices(tensor_name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", tensor_name)


def _validate_layer(layer: int, layer_count: int, minimum: int = 0) -> None:
    if not minimum <= abs(layer) <= layer_count:
        raise ValueError(
            f"layer must be from 1 to {layer_count}, or -1 for its output, got {layer}"
        )


def _pad_images(images: Sequence[np.ndarray], pin_memory: bool = False) -> torch.Tensor:
    """Stack images into (N, largest height, largest width, 3). The padding is not initialised."""
    shape = np.max([image.shape for image in images], axis=0)
    padded = torch.empty((len(images), *shape), dtype=torch.uint8, pin_memory=pin_memory)
    for target, image in zip(padded.numpy(), images, strict=True):
        target[: image.shape[0], : image.shape[1]] = image
    return padded


def _resize_by_area(padded: torch.Tensor, images: Sequence[np.ndarray], size: int) -> torch.Tensor:
    """Shrink each image as OpenCV's INTER_AREA does, in two matrix products for the whole batch."""
    if padded.shape[1:3] == (size, size):
        return padded

    def compute_weights(axis: int) -> torch.Tensor:
        """The fraction (N, size, padded length) of each output pixel that an input pixel covers."""
        scales = torch.tensor([image.shape[axis] / size for image in images])
        scales = scales.to(padded.device, non_blocking=padded.is_cuda)[:, None, None]
        starts = torch.arange(size, device=padded.device)[:, None] * scales
        indices = torch.arange(padded.shape[axis + 1], device=padded.device)
        overlaps = torch.minimum(starts + scales, indices + 1) - torch.maximum(starts, indices)
        return overlaps.clamp(min=0) / scales

    rows = torch.einsum("nyh,nhwc->nywc", compute_weights(0), padded.float())
    return torch.einsum("nxw,nywc->nyxc", compute_weights(1), rows).round().contiguous()


def _flatten_grid(features: torch.Tensor) -> torch.Tensor:
    """Turn a feature map (N, D, side, side) into tokens (N, side², D). Tokens are unchanged."""
    return features.flatten(2).transpose(1, 2) if features.ndim == 4 else features


def _has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is done in hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def _silence_logging(logging: Any) -> Iterator[None]:
    """Suppress each worker's progress bar, and the report on the unused classifier head."""
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
