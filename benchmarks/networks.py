"""From JPEG files to a network's vectors: dfisher against plain PyTorch.

python benchmarks/networks.py cpu IMAGES NETWORK
python benchmarks/networks.py gpu IMAGES NETWORK

IMAGES has a directory of JPEG files for each class. `cpu` gives CPU time on one thread. `gpu` gives
images a second on all cores, after a first pass that starts the processes and loads the network,
and the agreement of the GPU's vectors with the CPU's.
"""

import argparse
import json
import tempfile
import time
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from dask.system import CPU_COUNT
from PIL import Image
from timing import time_call, use_one_thread
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import resize

import dfisher
from dfisher.features.backbones import _has_bfloat16, load_backbone
from dfisher.features.encoders import PooledEncoder
from dfisher.features.networks import _compute_patches, _fetch_files, _resize_on_host
from dfisher.features.reading import ChunkReader
from dfisher.maths.fisher.pooling import pool_descriptors
from dfisher.sources.listing import list_source
from dfisher.sources.loading import load_image
from dfisher.sources.manifest import Manifest

SIZE, MAX_SIDE, SAMPLE_SIZE = 224, 512, 32


class JpegDataset(Dataset):
    """torchvision's fastest path on a CPU: libjpeg-turbo, then a vectorised resize of uint8."""

    def __init__(self, paths):
        self.paths = [str(path) for path in paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return resize(decode_image(self.paths[index], "RGB"), [SIZE, SIZE])


def load_embedder(network, device, dtype):
    """Return a function from a uint8 batch (N, 3, SIZE, SIZE) to mean features, without dfisher."""
    directory = _fetch_files(network)
    if is_timm := "architecture" in json.loads((directory / "config.json").read_bytes()):
        model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
    else:
        model = transformers.AutoModel.from_pretrained(directory)
    model = model.eval().to(device, dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def embed_batch(pixels):
        batch = (pixels.to(device, non_blocking=True).to(dtype) - 114) / 58
        output = model(batch.contiguous(memory_format=torch.channels_last))
        return output if is_timm else output.pooler_output

    return embed_batch


def measure_cpu(images, paths, network):
    def run_loop(embed_batch, paths):
        for batch in batched(paths, 32, strict=False):
            pixels = [Image.open(path).convert("RGB").resize((SIZE, SIZE)) for path in batch]
            embed_batch(torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2))

    torch.set_num_threads(1)
    with use_one_thread():
        for dtype in [torch.float32] + [torch.bfloat16] * _has_bfloat16(torch.device("cpu")):
            embed_batch = load_embedder(network, "cpu", dtype)
            run_loop(embed_batch, paths[:2])
            _, seconds = time_call(run_loop, embed_batch, paths[:SAMPLE_SIZE])
            print(f"| PyTorch loop, {dtype} | {1000 * seconds / SAMPLE_SIZE:.1f} ms |", flush=True)
        table = list_source(images, None).images.slice(0, SAMPLE_SIZE)
        chunk = Manifest.from_images(table, SAMPLE_SIZE).get_chunk(0)
        network.describe([load_image(paths[0], MAX_SIDE)])
        channels = {"deep": (network, PooledEncoder(network))}
        _, seconds = time_call(ChunkReader(None, MAX_SIDE).read, chunk, channels, True)
        print(f"| dfisher | {1000 * seconds / SAMPLE_SIZE:.1f} ms |", flush=True)


def measure_data_loader(paths, network, batch_size, worker_count):
    """Return the images a second of a DataLoader's second epoch."""
    torch.backends.cudnn.benchmark = True
    embed_batch = load_embedder(network, "cuda", torch.bfloat16)
    options = {"num_workers": worker_count, "pin_memory": True, "multiprocessing_context": "fork"}
    loader = DataLoader(JpegDataset(paths), batch_size, persistent_workers=True, **options)
    for _ in range(2):
        start = time.perf_counter()
        vectors = torch.cat([embed_batch(batch) for batch in loader]).cpu()
    return len(vectors) / (time.perf_counter() - start)


def measure_run(images, paths, network, encoding, **cluster):
    """Return the images a second of a run's encoding stage."""
    settings = {"channels.deep": {"network": network.network, "size": SIZE, "encoding": encoding}}
    with tempfile.TemporaryDirectory() as directory:
        options = {"preset": "deep", "settings": settings, "progress": False, **cluster}
        with dfisher.Run(directory, train={"images": images}, **options) as run:
            run.encode()
            # Another max_side is another cache key: the same work, on a cluster that has started.
            run = run.vary({"images.max_side": MAX_SIDE + 1})
            run.fit_vocabularies()
            start = time.perf_counter()
            run.encode()
            return len(paths) / (time.perf_counter() - start)


def compare_devices(paths, network, half):
    """Return the cosines between pooled vectors from the GPU, and from the CPU in float32."""
    images, vectors = [load_image(path, MAX_SIDE) for path in paths[:SAMPLE_SIZE]], []
    for options in (half, "cuda"), (False, "cpu"):
        backbone = load_backbone(_fetch_files(network), SIZE, -1, *options)
        tokens = backbone.extract_tokens([_resize_on_host(each.rgb, backbone) for each in images])
        patches = _compute_patches(backbone.layout)
        vectors.append([pool_descriptors(dfisher.Descriptors(t, patches)).ravel() for t in tokens])
    return np.prod(vectors, axis=0, dtype=float).sum(axis=1)


def measure_gpu(images, paths, network):
    for encoding in "pooled", "fisher":
        print(f"| dfisher, {encoding} | {measure_run(images, paths, network, encoding):,.0f} |")
    for batch_size in 64, 128, 256:
        for worker_count in CPU_COUNT - 2, CPU_COUNT:
            rate = measure_data_loader(paths, network, batch_size, worker_count)
            print(f"| DataLoader, {worker_count} workers, batches of {batch_size} | {rate:,.0f} |")
    for half in True, False:
        cosines = compare_devices(paths, network, half)
        print(f"{half=}: cosine with the CPU {cosines.mean():.6f}, at least {cosines.min():.6f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("images", type=Path)
    parser.add_argument("network")
    arguments = parser.parse_args()
    measure = measure_cpu if arguments.device == "cpu" else measure_gpu
    network = dfisher.Network(network=arguments.network, size=SIZE)
    measure(str(arguments.images), sorted(arguments.images.glob("*/*.jpg")), network)


if __name__ == "__main__":
    main()
