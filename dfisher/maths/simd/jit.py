"""The numba compilation options of all kernels, and their cache on disk."""

import ast
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching
from numba.core.runtime import rtsys

from dfisher.errors import DfisherError

# Sums may be reordered and fused, but infinities and NaN keep their meaning.
FAST_MATH = frozenset({"arcp", "contract", "nsz", "reassoc"})

_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": set(FAST_MATH), "error_model": "numpy"}
_FIRST_DEFINITION = re.compile(rb"\n\r?\n\r?\n(?:@|def |class )")  # Imports precede it.
_INNER: dict[str, Any] = {"no_cpython_wrapper": True}  # Python never calls these.


def _get_vector_width() -> int:
    """The host's width, unless tests override it. LLVM splits vectors that exceed a register."""
    native = "16" if binding.get_host_cpu_features().get("avx512f") else "8"
    if (width := os.environ.get("DFISHER_VECTOR_WIDTH") or native) not in ("8", "16"):
        raise DfisherError(f"DFISHER_VECTOR_WIDTH must be 8, 16 or unset, got {width!r}.")
    return int(width)


REGISTER = _get_vector_width()
"""The number of float32 values in one SIMD register."""


@cache
def _parse_module(path: Path, root: Path, package: str) -> tuple[bytes, list[Path]]:
    """The source at ``path``, and the files that it imports from ``package`` under ``root``."""
    source, names = path.read_bytes(), []
    for node in ast.parse(_FIRST_DEFINITION.split(source, 1)[0]).body:
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    stems = [root.joinpath(*name.split(".")) for name in names if name.split(".")[0] == package]
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return source, [file for file in files if file.is_file()]


@cache
def _hash_sources(file: str, module: str) -> str:
    """The digest of ``module`` and of all that it imports from its package, transitively."""
    paths, digest = [Path(file)], hashlib.sha256()
    root = paths[0].parents[module.count(".")]
    for path in paths:
        source, imported = _parse_module(path, root, module.partition(".")[0])
        digest.update(source)
        paths += [other for other in dict.fromkeys(imported) if other not in paths]
    return digest.hexdigest()[:12]


class _CacheFormat(caching.CompileResultCacheImpl):
    """Names cache files by all that a kernel compiles in. numba checks only the kernel's file."""

    def __init__(self, function: Any) -> None:
        self._digest = _hash_sources(function.__code__.co_filename, function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{REGISTER}.{self._digest}"

    def reduce(self, result: Any) -> Any:
        """Omit the environments of called functions that hold no Python object.

        Loading one imports its module, and those of numba's array methods import SciPy.
        """
        *fields, environments = super().reduce(result)
        return *fields, tuple(each for each in environments if each.consts)


class _Cache(caching.FunctionCache):
    _impl_class = _CacheFormat

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load machine code without the slow import of all that numba needs only to compile."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` on first use, and keep the machine code on disk if possible."""
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):  # No writable directory or no source: do not cache.
        dispatcher._cache = _Cache(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """Compile ``function`` into the kernels that call it."""
    return numba.njit(forceinline=True, **_OPTIONS, **_INNER)(function)
