"""A Dask preload that keeps one closed TLS connection from breaking the others.

A connection that fails with ``EPIPE`` leaves that error in OpenSSL's per-thread queue, and Python
raises it on the thread's next read of any connection (https://github.com/python/cpython/issues/148594).
So whenever a worker joins or leaves, a scheduler may drop another worker or its client.
"""

import ssl
from contextlib import suppress

from tornado.iostream import SSLIOStream

_close_socket = SSLIOStream.close_fd


def dask_setup(server: object = None) -> None:
    """Clear the error queue whenever a TLS connection of this process closes. Dask calls this."""
    SSLIOStream.close_fd = _close_socket_and_clear_errors  # type: ignore[method-assign,assignment]


def _close_socket_and_clear_errors(stream: SSLIOStream) -> None:
    _close_socket(stream)
    with suppress(ssl.SSLError):  # Python calls ERR_clear_error only on such a failure.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
