"""Running the proxy until a signal stops it."""

import socket

from yarl import URL

from dryserve.errors import InputError
from dryserve.server.listening import Server
from dryserve.server.record.file import RecordingFile
from dryserve.server.record.proxy import Proxy
from dryserve.server.record.recorder import Recorder

_GRACE_S = 30


def upstream_url(text: str) -> URL:
    """No message quotes it, since it may hold a key."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("--upstream must be a server's address, such as http://127.0.0.1:8000.")
    if url.user or url.password or url.query_string or url.fragment:
        raise InputError("--upstream takes no user, password or query. Remove them: each client sends its own key.")
    # A client's base URL ends in /v1, which it sends too.
    return url.with_path(url.raw_path.rstrip("/").removesuffix("/v1"), encoded=True)


def check_no_loop(upstream: URL, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    own = {host, "localhost", "0.0.0.0"} | ({"127.0.0.1", "::1"} if host in ("0.0.0.0", "::") else set())
    if upstream.port == port and upstream.host in own:
        raise InputError("--upstream is the proxy's own address. Give the server's, or choose another --port.")


def run_proxy(upstream: URL, listener: socket.socket, file: RecordingFile) -> None:
    server = Server(
        Proxy(upstream, Recorder(file)),
        f"Recording to {file.path}. Send requests to",
        _GRACE_S,
        lifespan="on",
        log_level="critical",  # its errors may quote a request
        server_header=False,
        date_header=False,
        timeout_keep_alive=75,
    )
    server.run_until_signal(listener)
