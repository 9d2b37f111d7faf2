"""One loopback server that plays an object store and the services that give out credentials."""

import json
import re
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from support.s3 import LoopbackServer


def moment(seconds_from_now):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_from_now))


@dataclass
class Seen:
    service: str
    host: str
    path: str
    fields: dict
    signer: str | None
    """The access key id that signed the request."""


class Cloud(LoopbackServer):
    """It holds one container, `bucket`, and works as an HTTP proxy for any host name too.

    Each key that it gives out has an id that tells how it was got, such as `admin+by+alice`.
    """

    def __init__(self):
        super().__init__(_Services)
        self.objects, self.seen = {"a": b"a"}, []
        self.lifetime, self.failures = 3600, []

    def asked(self, service):
        return [it for it in self.seen if it.service == service]


class _Services(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        cloud, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        path, fields = unquote(url.path), dict(parse_qsl(url.query, keep_blank_values=True))
        if body.startswith(b"Action="):
            service, fields = "sts", dict(parse_qsl(body.decode()))
        else:
            names = {"/federation/credentials": "sso", "/token": "oidc", "/container": "container"}
            service = "instance" if path.startswith("/latest") else names.get(path, "store")
        signer = re.search("Credential=([^/]*)/", self.headers.get("authorization", ""))
        seen = Seen(service, self.headers["host"], path, fields, signer and signer[1])
        cloud.seen.append(seen)
        if service != "store" and cloud.failures:
            return self.answer("<Error><Code>Refused</Code></Error>", cloud.failures.pop(0))
        getattr(self, service)(seen, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def keys(self, name):
        keys = {"AccessKeyId": name, "SecretAccessKey": "lent-secret", "SessionToken": "lent-token"}
        return keys | {"Expiration": moment(self.server.lifetime)}

    def sts(self, seen, _):
        action, role = seen.fields["Action"], seen.fields["RoleArn"].rpartition("/")[2]
        keys = self.keys(f"{role}+by+{seen.fields.get('WebIdentityToken', seen.signer)}")
        keys = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        result = f"<{action}Result><Credentials>{keys}</Credentials></{action}Result>"
        self.answer(f"<{action}Response>{result}</{action}Response>")

    def sso(self, seen, _):
        name = f"{seen.fields['role_name']}+by+{self.headers['x-amz-sso_bearer_token']}"
        keys = {"accessKeyId": name, "secretAccessKey": "lent-secret", "sessionToken": "lent-token"}
        keys["expiration"] = int(time.time() + self.server.lifetime) * 1000
        self.answer(json.dumps({"roleCredentials": keys}))

    def oidc(self, *_):
        self.answer(json.dumps({"accessToken": "renewed", "expiresIn": 3600}))

    def container(self, *_):
        keys = self.keys(f"container+by+{self.headers.get('authorization', 'nobody')}")
        self.answer(json.dumps(keys | {"Token": "lent-token"}))

    def instance(self, seen, _):
        keys = self.keys("instance") | {"Token": "lent-token", "Code": "Success"}
        page = json.dumps(keys) if seen.path.endswith("/role") else "role"
        self.answer(page, headers={"x-aws-ec2-metadata-token-ttl-seconds": 21600})

    def store(self, seen, _):
        objects, fields = self.server.objects, seen.fields
        key = seen.path.partition("/bucket/")[2] or seen.path[1:]
        if "list-type" in fields or fields.get("comp") == "list":
            return self.list(fields.get("prefix", ""), is_azure="comp" in fields)
        if self.command == "DELETE":
            objects.pop(key, None)
            return self.answer("", 204)
        if key not in objects:
            return self.answer("<Error><Code>NoSuchKey</Code></Error>", 404)
        content, headers = objects[key], {"etag": '"1"', "last-modified": self.date_time_string()}
        if wanted := self.headers.get("range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            content = content[first : last + 1]
            place = f"{first}-{first + len(content) - 1}/{len(objects[key])}"
            headers["content-range"] = f"bytes {place}"
        self.answer(content, 206 if wanted else 200, headers)

    def list(self, prefix, *, is_azure):
        def text(key):
            return re.sub("[\0-\x1f]", lambda it: f"&#x{ord(it[0]):X};", escape(key))

        keys = [key for key in self.server.objects if key.startswith(prefix)]
        names = {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys}
        items = ""
        for name in sorted(names):
            size = len(self.server.objects.get(name, ""))
            if name.endswith("/") and name != prefix:
                items += (_AZURE_FOLDER if is_azure else _FOLDER).format(text(name))
            else:
                items += (_AZURE_FILE if is_azure else _FILE).format(text(name), size)
        self.answer(f"<List><Blobs>{items}</Blobs></List>" if is_azure else f"<List>{items}</List>")

    def answer(self, body, status=200, headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


_FOLDER = "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>"
_FILE = (
    "<Contents><Key>{}</Key><Size>{}</Size><ETag>1</ETag>"
    "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
)
_AZURE_FOLDER = "<BlobPrefix><Name>{}</Name></BlobPrefix>"
_AZURE_FILE = (
    "<Blob><Name>{}</Name><Properties><Content-Length>{}</Content-Length>"
    "<Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified>"
    "<Content-Type>text/plain</Content-Type></Properties></Blob>"
)
