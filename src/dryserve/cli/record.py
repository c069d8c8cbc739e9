"""`dryserve record`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--upstream", required=True, metavar="URL", help="the real server: http://127.0.0.1:8000")
    parser.add_argument("--out", required=True, metavar="FILE", help="the recording; one that exists is added to")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8080, help="0 picks one (default: 8080)")


def main(arguments: Namespace) -> int:
    from dryserve.server.listening import listen, say
    from dryserve.server.record.file import RecordingFile
    from dryserve.server.record.running import check_no_loop, run_proxy, upstream_url

    upstream = upstream_url(arguments.upstream)
    with listen(arguments.host, arguments.port) as listener:
        check_no_loop(upstream, listener)
        with closing(RecordingFile(arguments.out)) as file:
            run_proxy(upstream, listener, file)
    lost = f" {file.lost:,} more passed unrecorded." if file.lost else ""
    say(f"Recorded {file.written:,} requests in {arguments.out}.{lost}")
    return 0
