"""Servers on loopback, for tests of remote storage."""

import socket
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _RangeRequestHandler(SimpleHTTPRequestHandler):
    """Serves byte ranges too. ``server.statuses`` fail some paths, and ``faults`` any, once."""

    def do_GET(self):
        self.server.requests.append(self.path)
        path = Path(self.translate_path(self.path))
        if status := self.server.statuses.get(self.path.partition("?")[0]):
            self.send_response(status)
            self.send_header("Location", self.path)
            self.end_headers()
        elif self.server.faults:
            self.send_error(self.server.faults.pop())
        elif "Range" in self.headers and path.is_file():
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            content = path.read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        else:
            super().do_GET()

    def log_message(self, *args):
        pass


@contextmanager
def serve_directory(directory):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(_RangeRequestHandler, directory=directory)
    ) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.faults, server.statuses = [], [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition was still false after {timeout} s"
        time.sleep(0.05)
