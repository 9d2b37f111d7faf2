"""A small Hub on loopback, which answers as the real one does and can be made to misbehave.

Like the real one, it sends large files on to a second server.
"""

import hashlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote

LARGE_BYTES = 100_000


@dataclass
class Model:
    commits: dict = field(default_factory=dict)
    main: str = ""
    token: str | None = None


class Hub:
    """Points this process and its children at itself, with an empty cache in `folder`.

    Each of `faults` spoils one download of a large file: `("drop", n)` and `("stall", n)` after n
    bytes, `("trickle", seconds)`, `("status", code)`, `("no ranges", n)` or `("corrupt", n)`.
    Each of `refusals` is the status and the headers of the answer to one request, or `None`.
    """

    def __init__(self, monkeypatch, folder):
        self.models, self.blobs, self.faults, self.requests = {}, {}, [], []
        self.refusals = []
        self.stopped = threading.Event()
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{it.server_port}" for it in self.servers)
        for name in (
            "HF_TOKEN",
            "HUGGING_FACE_HUB_TOKEN",
            "HF_TOKEN_PATH",
            "HF_HUB_CACHE",
            "HUGGINGFACE_HUB_CACHE",
            "HF_HUB_OFFLINE",
        ):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", self.url)
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        self.home = folder / "hf"

    def __enter__(self):
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def add(self, name, files, *, token=None):
        """Commits a folder, or a dict of names and bytes, to `main`. A token makes it gated.

        The name of a data set starts with `datasets/`.
        """
        if not isinstance(files, dict):
            files = {file.name: file.read_bytes() for file in files.iterdir() if file.is_file()}
        model = self.models.setdefault(name, Model(token=token))
        model.main = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        model.commits[model.main] = files
        return model.main

    def downloaded(self):
        """The names of the files that the Hub was asked for."""
        asked = (it.path for it in self.requests if it.command == "GET" and "/resolve/" in it.path)
        return [path.removeprefix("/datasets").split("/", 5)[5] for path in asked]


def _tree(files):
    folders = {str(it) for name in files for it in PurePosixPath(name).parents} - {"."}
    return [{"type": "directory", "path": it, "oid": "0" * 40} for it in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(it), "oid": hashlib.sha1(it).hexdigest()}
        for name, it in files.items()
    ]


class _Handler(BaseHTTPRequestHandler):
    commit = None

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append(self)
        if hub.refusals and (refusal := hub.refusals.pop(0)):
            return self.answer(*refusal)
        parts = self.path.partition("?")[0].strip("/").split("/")
        if parts[0] == "blobs":
            fault = hub.faults.pop(0) if hub.faults else (None, 0)
            return self.send_file(hub.blobs[parts[1]], *fault)
        is_info = parts[0] == "api"
        kind = "datasets/" if parts[is_info] == "datasets" else ""
        if is_info and len(parts) == 4:
            parts += ["revision", "main"]
        org, name, verb, revision, *file = parts[2 if is_info else bool(kind) :]
        file = [*map(unquote, file)]
        if (model := hub.models.get(f"{kind}{org}/{name}")) is None:
            return self.answer(
                404 if "Authorization" in self.headers else 401, error="RepoNotFound"
            )
        commit = model.main if revision == "main" else unquote(revision)
        if (files := model.commits.get(commit)) is None:
            return self.answer(404, error="RevisionNotFound")
        self.commit = commit
        if verb == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            found = [it for it in _tree(files) if it["path"] in asked]
            return self.send_file(json.dumps(found).encode())
        if verb == "tree" and kind:
            folder, is_deep = "/".join(file), "recursive=true" in self.path.lower()
            tree = [it for it in _tree(files) if it["path"].startswith(f"{folder}/".lstrip("/"))]
            tree = [it for it in tree if is_deep or it["path"].rpartition("/")[0] == folder]
            if not tree:
                return self.answer(404, error="EntryNotFound")
            return self.send_file(json.dumps(tree).encode())
        if verb == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(it), "oid": hashlib.sha1(it).hexdigest()}
                for name, it in files.items()
                if name.startswith("".join(file))
            ]
            if not tree:
                return self.answer(404, error="EntryNotFound")
            return self.send_file(json.dumps(tree).encode())
        if is_info:
            info = {"id": f"{org}/{name}", "sha": commit}
            info |= {"siblings": [{"rfilename": name} for name in files]}
            return self.send_file(json.dumps(info).encode())
        if model.token and self.headers["Authorization"] != f"Bearer {model.token}":
            return self.answer(403 if "Authorization" in self.headers else 401, error="GatedRepo")
        if (content := files.get("/".join(file))) is None:
            return self.answer(404, error="EntryNotFound")
        if len(content) < LARGE_BYTES:
            return self.send_file(content)
        tag = hashlib.sha256(content).hexdigest()
        hub.blobs[tag] = content
        linked = {"X-Linked-ETag": f'"{tag}"', "X-Linked-Size": len(content)}
        return self.answer(302, linked | {"Location": f"{hub.storage_url}/blobs/{tag}"})

    do_HEAD = do_POST = do_GET

    def answer(self, status, headers=None, error=None):
        self.send_response(status)
        usual = {"Content-Length": 0, "X-Error-Code": error, "X-Repo-Commit": self.commit}
        for name, value in (usual | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def send_file(self, content, fault=None, amount=0):
        if fault == "status":
            return self.answer(amount)
        headers, start = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, 0
        if "Range" in self.headers and fault != "no ranges":
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        body = content[start:]
        self.answer(206 if start else 200, headers | {"Content-Length": len(body)})
        if fault == "corrupt":
            body = body[:amount] + bytes([body[amount] ^ 1]) + body[amount + 1 :]
        elif fault == "trickle":
            for at in range(10):
                self.wfile.write(body[at : at + 1])
                time.sleep(amount / 10)
            body = body[10:]
        elif fault:
            body = body[:amount]
        if self.command != "HEAD":
            self.wfile.write(body)
        if fault == "stall":
            self.server.hub.stopped.wait()
