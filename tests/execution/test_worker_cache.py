import dask.config
import numpy as np
from distributed import Client

from dfisher.execution import worker_cache
from dfisher.storage.store import Store

ARRAY_BYTES = 100_000


def test_cache_keeps_the_first_artifacts_that_fit_its_share_of_worker_memory(tmp_path, request):
    store, names = Store(str(tmp_path)), list("abcde")
    for value, name in enumerate(names):
        store.write(name, {"values": np.full(ARRAY_BYTES, value, np.uint8)})

    def read_arrays():
        return [worker_cache.read(store, name)["values"] for name in names]

    def find_cache_hits():
        return [a is b for a, b in zip(read_arrays(), read_arrays(), strict=True)]

    worker_cache.clear()
    request.addfinalizer(worker_cache.clear)
    # 30% of the limit holds three arrays. The worker must not act on the test process's memory.
    options = {"memory_limit": 11 * ARRAY_BYTES, "n_workers": 1, "set_as_default": False}
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    thresholds = dict.fromkeys(["target", "spill", "pause"], False)
    with (
        dask.config.set({f"distributed.worker.memory.{k}": v for k, v in thresholds.items()}),
        Client(processes=False, **options, **loopback) as client,
    ):
        assert client.submit(find_cache_hits).result() == [True, True, True, False, False]
        assert [array[0] for array in client.submit(read_arrays).result()] == [0, 1, 2, 3, 4]
