"""Kernels on other processors and after upgrades. Each needs a process of its own."""

import os
import pickle
import subprocess
import sys
from functools import partial

import literal
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dfisher import Colour, Sift
from dfisher.estimators import FisherTransformer
from dfisher.features.encoders import PackedFisherEncoder
from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.fisher.em import StepwiseEm
from dfisher.maths.fisher.encoder import FisherEncoder
from dfisher.maths.fisher.pca import Moments, Projection
from dfisher.maths.forests.directions import draw_directions
from dfisher.maths.forests.splits import NodeTests
from dfisher.maths.forests.tiles import Tiles
from dfisher.maths.histograms.chi_squared import HistogramTable, SparseHistograms
from dfisher.maths.histograms.words import Quantiser
from dfisher.maths.simd.jit import REGISTER
from dfisher.sources.decoding import DecodedImage

OTHER_WIDTH = 24 - REGISTER


def run_python(script, directory, argument=None, **environment):
    """Run ``script`` with the variable ``argument`` set, and return its variable ``result``."""
    prefix = "import pickle, sys\nargument = pickle.load(sys.stdin.buffer)\n"
    (directory / "main.py").write_text(f"{prefix}{script}\npickle.dump(result, sys.stdout.buffer)")
    # -B, since Python would miss an edit that keeps a file's size and falls in the same second.
    command, data = [sys.executable, "-B", directory / "main.py"], pickle.dumps(argument)
    process = subprocess.run(command, input=data, capture_output=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr.decode()
    return pickle.loads(process.stdout)


def test_pickled_layout_is_the_plain_matrix():
    matrix = np.random.default_rng(0).random((3, 50), np.float32)
    _, (pickled, _) = Tiles.from_matrix(matrix).__reduce__()
    assert_array_equal(pickled, matrix)


@pytest.mark.slow
def test_used_objects_give_the_same_results_at_the_other_vector_width(tmp_path):
    rng = np.random.default_rng(0)
    x, patches = rng.random((70, 40), np.float32), rng.random((70, 4), np.float32)
    histograms = x / x.sum(axis=1, keepdims=True)
    tests = NodeTests.from_splits([(np.uint32([k]), np.float32([1]), 0.5) for k in range(9)])
    calls = [
        partial(FisherTransformer(3, power=1, random_state=0).fit([x]).transform, [x]),
        partial(literal.draw_gmm(rng, 37, 40).compute_log_joint, x),
        partial(Projection(x[0], rng.normal(size=(40, 35))), Descriptors(x, patches)),
        partial(Quantiser(rng.random((37, 40)), 2), x, patches),
        partial(draw_directions([40], 0, rng), [histograms]),
        partial(Tiles.from_responses(x[:, None]).compute_codes, tests),
        partial(
            HistogramTable.from_dense(histograms).compute_distances,
            SparseHistograms.from_dense(histograms),
        ),
    ]
    expected = [call() for call in calls]  # This caches the layouts in the objects.
    script = "from dfisher.maths.simd import jit\nresult = jit.REGISTER, [f() for f in argument]"
    width, actual = run_python(script, tmp_path, calls, DFISHER_VECTOR_WIDTH=str(OTHER_WIDTH))
    assert width == OTHER_WIDTH
    for pair in zip(actual, expected, strict=True):
        assert_allclose(*pair, rtol=0, atol=1e-4)


ENCODE_PIXELS = """
from dfisher.maths.simd import integers
from dfisher.sources.decoding import DecodedImage

if is_portable:
    integers._list_features = lambda context: []
pixels, channels = argument
image = DecodedImage.from_array(pixels)
result = [encoder.compute_vector(*descriptor.describe([image])) for descriptor, encoder in channels]
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_portable", [False, True], ids=["other width", "no x86 instructions"])
def test_integer_kernels_give_the_same_vectors_on_other_processors(is_portable, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(90, 110, 3), dtype=np.uint8)
    channels, expected, em = [], [], StepwiseEm(37)
    for descriptor in Sift(step=4), Colour(step=4):
        [row] = descriptor.describe([DecodedImage.from_array(pixels)])
        projection = Projection.fit(Moments.from_values(row.values), 20)
        fisher = FisherEncoder(em.build_gmm(em.initialise(projection(row), seed=0)), power=1)
        channels.append((descriptor, encoder := PackedFisherEncoder(projection, fisher, "4bit")))
        expected.append(encoder.compute_vector(row))
    environment = {"DFISHER_VECTOR_WIDTH": str(OTHER_WIDTH)}
    if is_portable:  # Its kernels must not enter the shared cache.
        environment = {"NUMBA_CACHE_DIR": str(tmp_path)}
    script = f"is_portable = {is_portable}{ENCODE_PIXELS}"
    actual = run_python(script, tmp_path, (pixels, channels), **environment)
    for pair in zip(actual, expected, strict=True):
        assert literal.compute_cosine(*pair) > 0.9999


KERNEL_MODULE = """
from dfisher.maths.simd.jit import kernel
from plugin import scaling

@kernel
def compute(x):
    return scaling.scale(x)
"""

INLINED_MODULE = """
from dfisher.maths.simd.jit import inline
from plugin.constants import FACTOR

@inline
def scale(x):
    return x * FACTOR
"""


def test_loading_a_cached_kernel_does_not_import_scipy_linalg():
    code = """
import sys, numpy as np
from dfisher.maths.fisher.encoder import FisherEncoder, Gmm
FisherEncoder(Gmm(np.ones(1), np.zeros((1, 2)), np.ones((1, 2))))(np.ones((3, 2)), np.zeros((3, 2)))
print("scipy.linalg" in sys.modules)
"""
    _, loaded = (subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2))
    assert loaded.strip() == "False"


def test_kernel_cache_is_reused_until_an_indirect_import_changes(tmp_path):
    (package := tmp_path / "plugin").mkdir()
    (package / "kernels.py").write_text(KERNEL_MODULE)
    (package / "scaling.py").write_text(INLINED_MODULE)
    script = (
        "from plugin.kernels import compute\nresult = compute(5), len(compute.stats.cache_hits)"
    )
    for factor, cache_hits in (2, 0), (2, 1), (3, 0):
        (package / "constants.py").write_text(f"FACTOR = {factor}")
        assert run_python(script, tmp_path) == (5 * factor, cache_hits)


CONVERT_HALVES = """
import numpy as np
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store

@kernel
def convert(source, target):
    for index in range(0, len(source), 16):
        store(target, index, load(source, index, 16))
    return target

result = [convert(source, np.empty(len(source), dtype)) for source, dtype in argument]
result.append("".join(convert.inspect_asm().values()))
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cpu", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["host", "no F16C"])
def test_float16_conversion_matches_numpy(cpu, tmp_path):
    bits = np.arange(2**16, dtype=np.uint16)
    halves = bits.view(np.float16).astype(np.float32)
    ties = (halves + np.roll(halves, 1)) / 2
    random = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    floats = np.hstack([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), random])
    argument = [(bits, np.float32), (floats, np.uint16)]
    widened, narrowed, assembly = run_python(CONVERT_HALVES, tmp_path, argument, **cpu)
    assert_array_equal(widened, halves)
    assert_array_equal(narrowed.view(np.float16), floats.astype(np.float16))
    # Calls to these routines abort wherever the C runtime lacks them.
    assert not [name for name in ("__extendhfsf2", "__truncsfhf2") if name in assembly]
