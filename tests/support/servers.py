"""Loopback servers that replace S3, the Hugging Face hub and the hosts of the challenge's archives."""

import hashlib
import logging
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from shutil import make_archive

from objdisc.data.download import ARCHIVES, Archive

POLL_INTERVAL_SECONDS = 0.01


@contextmanager
def _serve_in_thread(server):
    threading.Thread(target=server.serve_forever, args=(POLL_INTERVAL_SECONDS,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


class _FaultyHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._respond(fault=None)

    def do_GET(self):
        self.server.get_paths.append(self.path)
        self.wfile.write(self._respond(next(self.server.faults.get(self.path, iter(())), None)))

    def _respond(self, fault):
        """Send the headers, and return the body."""
        content = self.server.files.get(self.path.partition("?")[0])
        status = 404 if content is None else 503 if fault == "unavailable" else 200
        if status != 200 or fault == "html":
            content = b"<html>\n<body>Sorry</body>\n</html>"
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.server.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        return {"cut": content[: len(content) // 2], "wrong_bytes": content[::-1]}.get(fault, content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_files(files, headers=None):
    """Yield an HTTP server of `files`, which maps URL paths to bytes.

    `server.faults` maps a path to an iterator of the faults of its next GET requests: "cut", "wrong_bytes", "html" or
    "unavailable". `server.get_paths` lists the GET requests so far.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _FaultyHandler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.files = files
    server.headers = headers or {}
    server.faults = {}
    server.get_paths = []
    with _serve_in_thread(server):
        yield server


def add_challenge_archives(server, source_directory, archive_directory):
    """Pack the members of `ARCHIVES` from `source_directory`, and return the same mapping with `server`'s URLs."""
    archives = {}
    for role, archive in ARCHIVES.items():
        file_name = archive.url.rpartition("/")[2]
        stem, _, archive_format = file_name.rpartition(".")
        path = make_archive(archive_directory / stem, archive_format, source_directory, archive.member)
        content = Path(path).read_bytes()
        server.files[f"/{file_name}"] = content
        archives[role] = Archive(f"{server.url}/{file_name}", archive.member, hashlib.sha256(content).hexdigest())
    return archives


@contextmanager
def serve_challenge_archives(source_directory, archive_directory):
    """Yield `ARCHIVES` with loopback URLs and the content of `source_directory`."""
    with serve_files({}) as server:
        yield add_challenge_archives(server, source_directory, archive_directory)


@contextmanager
def start_s3_server():
    """Yield moto's S3 server. It responds with HTTP 500 whenever `server.should_fail(method, path)` is true.

    `server.requests` lists each request's method and path. The server also serves moto's other services, such as EC2.
    """
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    s3_application = DomainDispatcherApplication(create_backend_app)

    def handle_request(environ, start_response):
        request = (environ["REQUEST_METHOD"], environ["PATH_INFO"])
        server.requests.append(request)
        if server.should_fail(*request):
            start_response("500 Internal Server Error", [])
            return [b"<Error><Code>InternalError</Code><Message>try again</Message></Error>"]
        return s3_application(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    server.should_fail = lambda method, path: False
    server.requests = []
    server.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with _serve_in_thread(server):
        yield server
