"""As much of the hub's HTTP interface as a download uses, on loopback."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from common.cluster.addresses import join_address
from tests.cluster.harness import HOST

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def mock_hub(folder, host=HOST, *, sent=None, ranges=True, reported=COMMIT):
    """Serves `folder` as test/open, and as test/gated without access. Yields its URL.

    It serves subfolders one level deep. `sent` is a Counter of each file's bytes sent.
    `reported` is the commit that the model info names.
    """
    paths = (path for path in (*folder.iterdir(), *folder.glob("*/*")) if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    etags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    def as_json(value):
        return 200, {}, json.dumps(value).encode()

    def answer(path):
        match path.partition("?")[0].strip("/").split("/"):
            case ["api", "models", "test", "open" | "gated" as name, "revision", revision]:
                if revision not in ("main", COMMIT):
                    return 404, {"X-Error-Code": "RevisionNotFound"}, b""
                return as_json({"id": f"test/{name}", "sha": reported})
            case ["api", "models", "test", "open" | "gated", "tree", commit]:
                if commit != COMMIT:
                    return 404, {}, b""
                return as_json(
                    [
                        {"type": "file", "path": name, "size": len(data), "oid": etags[name]}
                        for name, data in files.items()
                    ]
                )
            case ["test", "open", "resolve", revision, *parts]:
                if revision not in ("main", COMMIT):
                    return 404, {"X-Error-Code": "RevisionNotFound"}, b""
                if (name := unquote("/".join(parts))) not in files:
                    return 404, {"X-Error-Code": "EntryNotFound"}, b""
                return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{etags[name]}"'}, files[name]
            case ["test", "gated", "resolve", *_]:
                return 401, {"X-Error-Code": "GatedRepo"}, b""
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path)
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if ranges and wanted and status == 200:
                status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            if sent is not None and self.command == "GET" and "ETag" in headers:
                sent[self.path.split("/", 5)[5]] += len(body)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):  # a client may want only the start
                    self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Server((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{join_address(host, server.server_port)}"
        finally:
            server.shutdown()
