"""A hub on loopback, which speaks as much of the protocol as downloading needs."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_made_up_for_tests"
_INFO = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/revision/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repository:
    access: str = "public"  # or "gated" or "private"
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.requests, self.downloads = [], []
        self.ranges = []  # the file, start and end of each range that was sent
        self.lfs = self.serves_ranges = True
        self.outage = lambda path: None  # a status, a body, "hang up" or "cut off"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, revision="main", access="public"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        repository = self.repositories.setdefault(name, Repository(access))
        repository.refs[revision], repository.commits[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        self.cut_off = False
        match hub.outage(path):
            case "hang up":
                return None
            case "cut off":
                self.cut_off = True
            case bytes(body):
                return self.answer(200, body=body)
            case int(status) if status:
                return self.answer(status)
        asked = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if asked is None:
            return self.answer(404)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token == "expired":
            message = "Invalid credentials in Authorization header"
            return self.answer(401, {"X-Error-Message": message})
        repository = hub.repositories.get(asked["name"])
        if repository is None or (repository.access == "private" and token != TOKEN):
            return self.answer(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        revision = unquote(asked["revision"])
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        if asked.re is _INFO:  # anyone may list a gated repository
            info = {
                "id": asked["name"],
                "sha": commit,
                "siblings": [{"rfilename": f} for f in files],
            }
            return self.answer(200, body=json.dumps(info).encode())
        if repository.access == "gated" and token != TOKEN:
            return self.answer(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        file, headers = unquote(asked["file"]), {"X-Repo-Commit": commit}
        if file not in files:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{hashlib.sha1(files[file]).hexdigest()}"'
        if hub.lfs and file.endswith((".safetensors", ".bin", ".gguf")):
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(files[file]).hexdigest()}"'
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if part and hub.serves_ranges:
            start, end = int(part[1]), min(int(part[2]) + 1, len(files[file]))
            hub.ranges.append((file, start, end))
            return self.answer(206, headers, files[file][start:end])
        if self.command == "GET":
            hub.downloads.append(file)
        return self.answer(200, headers, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.cut_off else body)

    def log_message(self, *_):
        pass
