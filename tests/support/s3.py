"""A real S3 server on loopback, a client that shares no code with trainio, and a faulty network."""

import hashlib
import hmac
import http.client
import os
import secrets
import shutil
import socket
import struct
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from xml.etree import ElementTree

import pytest

from support import ROOT, missing_oracle

REGION = "us-east-1"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Server:
    port: int
    key: str
    secret: str

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, method, path, query=None, body=b""):
        """The body of the answer to a signed request, which must succeed."""
        path, moment = quote(path), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        query = "&".join(f"{k}={quote(v, safe='')}" for k, v in sorted((query or {}).items()))
        headers = {
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
            "x-amz-date": moment,
        }
        names, lines = ";".join(headers), "".join(f"{k}:{v}\n" for k, v in headers.items())
        canonical = "\n".join([method, path, query, lines, names, "UNSIGNED-PAYLOAD"])
        scope = f"{moment[:8]}/{REGION}/s3/aws4_request"
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        signature = f"AWS4{self.secret}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{digest}"):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, f"{path}?{query}", body, headers)
            answer = connection.getresponse()
            content = answer.read()
        finally:
            connection.close()
        if answer.status >= 300:
            raise OSError(f"{method} {path}: {answer.status} {content[:300]!r}")
        return content

    def new_bucket(self):
        name = f"test-{secrets.token_hex(6)}"
        self.request("PUT", f"/{name}")
        return Bucket(self, name)


@dataclass(frozen=True)
class Bucket:
    server: Server
    name: str

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        """What `trainio.storage.Path` needs to reach it."""
        server = self.server
        keys = {"access_key_id": server.key, "secret_access_key": server.secret}
        return {**keys, "endpoint": server.endpoint, "region": REGION}

    @property
    def env(self):
        """The same, as environment variables."""
        return {
            "AWS_ACCESS_KEY_ID": self.server.key,
            "AWS_SECRET_ACCESS_KEY": self.server.secret,
            "AWS_ENDPOINT_URL": self.server.endpoint,
            "AWS_REGION": REGION,
        }

    def put(self, key, content):
        self.server.request("PUT", f"/{self.name}/{key}", body=content)
        return f"{self.url}/{key}"

    def put_folder(self, prefix, folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{prefix}"

    def get(self, key):
        return self.server.request("GET", f"/{self.name}/{key}")

    def delete(self, key):
        self.server.request("DELETE", f"/{self.name}/{key}")

    def keys(self, prefix=""):
        """Every object, hidden ones included, up to a thousand."""
        return self._listed({"list-type": "2", "prefix": prefix}, "Contents")

    def uploads(self):
        """The keys of multipart uploads that were neither completed nor aborted."""
        return self._listed({"uploads": ""}, "Upload")

    def abort(self, key, upload):
        self.server.request("DELETE", f"/{self.name}/{key}", {"uploadId": upload})

    def _listed(self, query, tag):
        listing = ElementTree.fromstring(self.server.request("GET", f"/{self.name}", query))
        return sorted(key.text for key in listing.findall(f"{{*}}{tag}/{{*}}Key"))


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=ROOT / ".venvs" / "minio" / "bin")


@contextmanager
def running_minio(folder):
    """MinIO on a loopback port, with its update check and its reports off."""
    server = Server(free_port(), f"key{secrets.token_hex(8)}", f"secret{secrets.token_hex(12)}")
    variables = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": server.key,
        "MINIO_ROOT_PASSWORD": server.secret,
    }
    address, log = f"127.0.0.1:{server.port}", folder / "minio.log"
    command = [find_minio(), "server", "--quiet", "--address", address, folder / "data"]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                server.new_bucket()
                break
            except OSError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MinIO did not start: {log.read_text()}") from error
                time.sleep(0.1)
        yield server
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not find_minio():
        missing_oracle("MinIO is not installed; run scripts/install-minio")
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio):
    """An empty bucket. Reach it with its `options`, or put its `env` in the environment."""
    return minio.new_bucket()


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free loopback port for the length of a `with` block."""

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


@dataclass
class Request:
    number: int
    method: str
    path: str
    num_answered_bytes: int = 0


class FaultProxy(LoopbackServer):
    """Stands before a server. `fault(request)` chooses what goes wrong with each request:

    - `None`: nothing.
    - `"503"`: the answer is 503, with an error page.
    - `"drop"`: the connection is reset before the server sees the request.
    - `"stall"`: there is never an answer.
    - `"lose"`: the server acts on the request, and its answer is lost.
    - `"cut"`: the connection ends in the middle of the answer.
    - `"hang"`: the answer stalls in its middle.
    """

    FAULTS = ("503", "drop", "stall", "lose", "cut", "hang")

    def __init__(self, server, fault=lambda request: None):
        super().__init__(_Forwarder)
        self.upstream_port, self.fault = server.port, fault
        self.requests, self.faults = [], []


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy = self.server
        request = Request(len(proxy.requests), self.command, self.path)
        proxy.requests.append(request)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if fault := proxy.fault(request):
            proxy.faults.append(fault)
        if fault == "503":
            return self.send_error(503)
        if fault in ("drop", "stall"):
            return self.hang_up(waits=fault == "stall")

        # The Host header is signed, so it goes on as it came.
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        if fault == "lose":
            return self.hang_up(waits=False)
        request.num_answered_bytes = len(content)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() == "transfer-encoding":
                name, value = "content-length", len(content)
            self.send_header(name, value)
        self.end_headers()
        if fault and content:
            self.wfile.write(content[: len(content) // 2])
            return self.hang_up(waits=fault == "hang")
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def hang_up(self, *, waits):
        if waits:
            self.server.closing.wait()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *_):
        pass
