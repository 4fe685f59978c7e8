"""The parts of VLFeat 0.9.21 that dfisher is compared with, through ctypes, on one thread.

Set VLFEAT_LIB to the library. conda-forge's build has the SIMD kernels and Debian's does not, so
only the former is fair to time.
"""

import os
from ctypes import CDLL, POINTER, Structure, c_double, c_float, c_int, c_size_t, c_void_p, string_at
from functools import cache

import numpy as np

from dfisher.maths.fisher.mixture import Gmm

FLOAT = 1
IMPROVED = 3  # the square root and the L2 normalisation


class DsiftFilter(Structure):
    """The head of the C struct. Its accessors are inline, so the library does not export them."""

    _fields_ = (
        ("size_and_step", c_int * 4),
        ("bounds", c_int * 4),
        ("geometry", c_int * 5),
        ("use_flat_window", c_int),
        ("window_size", c_double),
        ("frame_count", c_int),
        ("descriptor_size", c_int),
        ("frames", POINTER(c_double)),
        ("descriptors", POINTER(c_float)),
    )


@cache
def load_library():
    vl = CDLL(os.environ.get("VLFEAT_LIB", "libvl.so"))
    vl.vl_dsift_new_basic.restype = POINTER(DsiftFilter)
    vl.vl_gmm_new.restype = vl.vl_configuration_to_string_copy.restype = c_void_p
    for part in "priors", "means", "covariances":
        getattr(vl, f"vl_gmm_get_{part}").restype = POINTER(c_float)
    vl.vl_set_simd_enabled(1)
    vl.vl_set_num_threads(c_size_t(1))
    return vl


def has_simd():
    report = string_at(load_library().vl_configuration_to_string_copy()).decode()
    return any("Static config" in line and "SSE2" in line for line in report.splitlines())


def compute_dense_sift(grey, patch, step):
    """Return flat-window descriptors (N, 128) and centres (N, 2) in pixels, on dfisher's grid."""
    vl, (height, width), cell = load_library(), grey.shape, patch // 4
    if min(height, width) < patch:
        return np.empty((0, 128), np.float32), np.empty((0, 2))
    pixels = np.ascontiguousarray(grey, np.float32)
    handle = vl.vl_dsift_new_basic(width, height, step, cell)
    state, margin = handle.contents, cell // 2
    # The bounds are on the centres of the outer cells.
    state.bounds[:] = margin, margin, width - cell + margin, height - cell + margin
    state.use_flat_window = 1
    vl.vl_dsift_process(handle, _get_pointer(pixels))
    descriptors = np.ctypeslib.as_array(state.descriptors, (state.frame_count, 128)).copy()
    centres = np.ctypeslib.as_array(state.frames, (state.frame_count, 4))[:, :2].copy()
    vl.vl_dsift_delete(handle)
    return descriptors, centres


def fit_gmm(x, gaussians, iterations, variance_floor):
    """Run VLFeat's k-means initialisation and then EM, on float32 points."""
    vl, size = load_library(), c_size_t(len(x))
    handle = c_void_p(vl.vl_gmm_new(FLOAT, c_size_t(x.shape[1]), c_size_t(gaussians)))
    vl.vl_gmm_set_max_num_iterations(handle, c_size_t(iterations))
    vl.vl_gmm_set_covariance_lower_bound(handle, c_double(variance_floor))
    vl.vl_gmm_init_with_kmeans(handle, _get_pointer(x), size, None)
    vl.vl_gmm_em(handle, _get_pointer(x), size)
    shape = gaussians, x.shape[1]
    gmm = Gmm(
        np.ctypeslib.as_array(vl.vl_gmm_get_priors(handle), shape[:1]).astype(float),
        np.ctypeslib.as_array(vl.vl_gmm_get_means(handle), shape).astype(float),
        np.ctypeslib.as_array(vl.vl_gmm_get_covariances(handle), shape).astype(float),
    )
    vl.vl_gmm_delete(handle)
    return gmm


def compute_fisher_vector(x, weights, means, variances):
    """Return the improved vector (2, K, D) of points. All arguments are C-ordered float32."""
    gaussians, dimensions = means.shape
    vector = np.empty((2, gaussians, dimensions), np.float32)
    mixture = (
        c_size_t(dimensions),
        c_size_t(gaussians),
        _get_pointer(variances),
        _get_pointer(weights),
    )
    load_library().vl_fisher_encode(
        _get_pointer(vector),
        FLOAT,
        _get_pointer(means),
        *mixture,
        _get_pointer(x),
        c_size_t(len(x)),
        IMPROVED,
    )
    return vector


def _get_pointer(array):
    return c_void_p(array.ctypes.data)
