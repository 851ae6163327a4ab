"""As much of the Hub's protocol as its client needs, for the one repository a/b."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.refs = root, {}
        self.downloads, self.ranges = [], []  # the names asked for, whole and in part
        self.failures = {}  # from a part of a URL to a status, with None for silence
        self.obeys_ranges = True
        self.after_download = lambda: None
        self.stopped = threading.Event()

    def commit(self, revision="main"):
        """The folder of a new, empty commit, at which this revision now points."""
        folder = self.root / f"{len(list(self.root.glob('*'))) + 1:040x}"
        folder.mkdir(parents=True)
        self.refs[revision] = self.refs[folder.name] = folder
        return folder

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        for part, status in hub.failures.items():
            if part in path:
                return self.answer(status) if status else hub.stopped.wait(5)
        listing = re.fullmatch("/api/models/a/b(?:/revision/([^/]+))?", path)
        if not (asked := listing or re.fullmatch("/a/b/resolve/([^/]+)/(.+)", path)):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.refs.get(unquote(asked[1] or "main"))):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        return self.list_files(commit) if listing else self.send_file(commit, unquote(asked[2]))

    do_HEAD = do_GET

    def list_files(self, commit):
        files = [{"rfilename": str(path.relative_to(commit))} for path in commit.rglob("*.*")]
        info = {"id": "a/b", "sha": commit.name, "siblings": files}
        self.answer(200, {}, json.dumps(info).encode())

    def send_file(self, commit, name):
        hub, content = self.server, (commit / name).read_bytes()
        headers = {"X-Repo-Commit": commit.name, "ETag": hashlib.sha256(content).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            hub.ranges.append(name)
        elif self.command == "GET":
            hub.downloads.append(name)
            hub.after_download()
        if not (span and hub.obeys_ranges):
            return self.answer(200, headers, content)
        start, end = int(span[1]), min(int(span[2]) + 1, len(content))
        if start >= len(content):
            return self.answer(416)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return self.answer(206, headers, content[start:end])

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client may stop reading
                self.wfile.write(body)

    def log_message(self, *_):
        pass
