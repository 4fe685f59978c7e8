import asyncio

import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.security import Security
from tornado.iostream import SSLIOStream

from dfisher.execution import tls


def test_closed_connection_does_not_break_another(monkeypatch):
    pytest.importorskip("cryptography")
    monkeypatch.setattr(SSLIOStream, "close_fd", SSLIOStream.close_fd)  # restored afterwards
    tls.dask_setup()
    security = Security.temporary()

    async def exchange_messages():
        accepted = asyncio.Queue()
        options = security.get_listen_args("scheduler")
        async with listen("tls://127.0.0.1:0", accepted.put, **options) as listener:

            async def open_pair():
                options = security.get_connection_args("worker")
                return await connect(listener.contact_address, **options), await accepted.get()

            (healthy, healthy_peer), (broken, broken_peer) = await open_pair(), await open_pair()
            broken_peer.abort()
            with pytest.raises(CommClosedError):  # noqa: PT012
                for _ in range(100):
                    await broken.write("lost")
            reading = asyncio.ensure_future(healthy.read())
            await asyncio.sleep(0)  # The first read finds no data, and so consults the error queue.
            await healthy_peer.write("delivered")
            try:
                return await reading
            finally:
                healthy.abort()
                healthy_peer.abort()

    assert asyncio.run(exchange_messages()) == "delivered"
