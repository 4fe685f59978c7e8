"""Time the listing of a large source, and the overhead of validating a JPEG.

python benchmarks/listing.py [--images 350000] [--formats ...] [--scratch DIRECTORY]
"""

import argparse
import os
import resource
import tarfile
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import simplejpeg

from dfisher.sources.decoding import decode_image
from dfisher.sources.files import MAX_LINKS
from dfisher.sources.listing import list_source

N_CLASSES = 1000
FORMATS = ["classes", "manifest.csv", "shards"]


def create_sources(root: Path, n_images: int) -> None:
    """Every class is a link to a real directory or tar, so millions of images cost no disk."""
    names = [f"{n:08}.jpg" for n in range(n_images // N_CLASSES)]
    directories = [root / f"real{n}" for n in range(N_CLASSES // MAX_LINKS + 1)]
    for directory in root / "classes", root / "shards", *directories:
        directory.mkdir()
    with tarfile.open(root / "real.tar", "w") as tar:
        for name in names:
            for directory in directories:
                (directory / name).touch()
            tar.addfile(tarfile.TarInfo(name))
    with open(root / "manifest.csv", "w") as manifest:
        manifest.write("path,label\n")
        for n in range(N_CLASSES):
            label = f"n{n:08}"
            os.symlink(directories[n // MAX_LINKS], root / "classes" / label)
            os.symlink(root / "real.tar", root / "shards" / f"{label}.tar")
            manifest.writelines(f"classes/{label}/{name},{label}\n" for name in names)


def measure_validation_overhead() -> float:
    """Return the seconds that validation adds, on a tiny image so that decoding is negligible."""
    content = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    ours = min(
        timeit.repeat(lambda: decode_image(content, 500), timer=time.process_time, number=1000)
    )
    bare = min(
        timeit.repeat(
            lambda: simplejpeg.decode_jpeg(content, "GRAY"), timer=time.process_time, number=1000
        )
    )
    return (ours - bare) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=350_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--scratch")
    args = parser.parse_args()
    print(f"validating a JPEG: {measure_validation_overhead() * 1e6:.1f} µs")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        create_sources(Path(scratch), args.images)
        for source in args.formats:
            start = time.process_time()
            n_listed = len(list_source(f"{scratch}/{source}").images)
            print(f"{source}: {n_listed:,} images in {time.process_time() - start:.1f} s of CPU")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
