"""Stages that overlap in one process."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dfisher.config.experiment import resolve_settings
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.executor import SerialExecutor
from dfisher.storage.store import Store


def test_concurrent_stages_with_one_key_compute_once(tmp_path):
    context, calls = Context(Store(str(tmp_path)), resolve_settings(), SerialExecutor()), []

    def run_stage(value):
        def compute_arrays():
            calls.append(value)
            time.sleep(0.05)
            return {"x": np.array([value])}

        return context.cache_arrays("", CacheKey("analyses", {"x": value}), compute_arrays)["x"][0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_stage, [1, 1, 2, 1])) == [1, 1, 2, 1]
    assert sorted(calls) == [1, 2]
