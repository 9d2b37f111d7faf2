"""A web server on loopback whose pages a test sets."""

import zlib
from http.server import BaseHTTPRequestHandler

from support.s3 import LoopbackServer


class WebServer(LoopbackServer):
    """`pages` maps a path with its query to bytes, or to a function that answers the request."""

    def __init__(self):
        super().__init__(_Pages)
        self.pages, self.requests, self.serves_ranges = {}, [], True

    def add(self, path, page):
        self.pages[path] = page
        return self.endpoint + path


class _Pages(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path)
        if callable(page):
            page(self)
        elif page is None:
            self.answer(b"<h1>Nothing here</h1>", 404)
        elif self.server.serves_ranges and "range" in self.headers:
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            part = page[first : last + 1]
            place = f"bytes {first}-{first + len(part) - 1}/{len(page)}"
            headers = {"content-range": place, "etag": f'"{zlib.crc32(page)}"'}
            self.answer(part, 206 if part else 416, headers)
        else:
            self.answer(page)

    do_PUT = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
