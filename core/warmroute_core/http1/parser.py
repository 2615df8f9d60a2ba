"""Reads one request's head and its body's framing from bytes. It does no I/O.

httptools parses all that it is given, and cannot say where a message ended. So each part has a
parser of its own, which is given nothing past its end, and the rest is handed back.
"""

from urllib.parse import unquote, urlsplit

import httptools

from warmroute_core.errors import ApiError

MAX_HEADER_BYTES = 32 * 2**10
MAX_HEADERS = 128
_SINGLE_HEADERS = ("content-length", "content-type", "host", "transfer-encoding", "user-agent")
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def header_too_long() -> ApiError:
    return ApiError(f"A header or the URL is over {MAX_HEADER_BYTES:,} bytes.", status=431)


def too_many_headers() -> ApiError:
    return ApiError(f"The request has over {MAX_HEADERS} headers.", status=431)


def not_http(reason: str) -> ApiError:
    return ApiError(f"The request is not valid HTTP: {reason}.")


class RequestHead:
    """Filled in by `feed`, and to be read once it `is_complete`."""

    method: str
    target: str
    """The path and the query, as they were sent."""
    path: str
    """Decoded."""
    headers: dict[str, str]
    """By names in lower case. Of two with one name, the first counts."""
    is_http_1_1: bool
    keeps_alive: bool
    content_length: int | None
    """None if its body comes in chunks."""

    def __init__(self) -> None:
        self.is_complete = False
        self.header_lines: list[tuple[str, str]] = []
        """All of them in order, with names in lower case."""
        self._url = b""
        self._line_bytes = 0
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes) -> bytes:
        """Gives what follows the head. Raises `ApiError` for one that is to be refused."""
        if not self._url:
            data = data.lstrip(b"\r\n")
        start = 0
        try:
            while start < len(data):
                end = _next_possible_end(data, start)
                self._parse(data[start:end])
                if self.is_complete:
                    self._interpret()
                    return data[end:]
                start = end
        except ApiError:
            self.close()
            raise
        line_start = data.rfind(b"\n") + 1
        self._line_bytes = len(data) - line_start + (0 if line_start else self._line_bytes)
        if self._line_bytes > MAX_HEADER_BYTES + len("OPTIONS  HTTP/1.1\r"):
            self.close()
            raise header_too_long()
        return b""

    def close(self) -> None:
        """For one that will never be complete. Its parser refers back to it."""
        del self._parser

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # the offer is ignored, and any body is framed as usual
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, ApiError):  # from a callback
                raise error.__context__ from None
            raise not_http(str(error)) from None

    def _interpret(self) -> None:
        lines = self.header_lines
        self.headers = headers = dict(reversed(lines))
        if len(headers) < len(lines):
            for name in _SINGLE_HEADERS:
                if sum(each == name for each, _ in lines) > 1:
                    raise not_http(f"Duplicate '{name.title()}' header found")
        if self.is_http_1_1 and "host" not in headers:
            raise not_http("Missing 'Host' header in request")
        if (coding := headers.get("transfer-encoding")) is None:
            # The parser has checked its digits, but takes any number of leading zeros.
            self.content_length = int(headers.get("content-length", "")[-20:] or 0)
        elif coding.lower() == "chunked" and "content-length" not in headers:
            self.content_length = None
            self.keeps_alive &= self.is_http_1_1  # a proxy that old may have framed it otherwise
        else:
            raise not_http("Transfer-Encoding must be `chunked` alone, with no Content-Length")
        self.target = target = self._url.decode("utf-8", "surrogateescape")
        if self.method == "CONNECT":
            self.keeps_alive = False  # what follows is not HTTP
        elif target[0] != "/" or "#" in target:
            self.target = target = _path_and_query(target)
        path = target.partition("?")[0]
        self.path = unquote(path) if "%" in path else path
        del self._parser

    # The parser's callbacks

    def on_url(self, piece: bytes) -> None:
        self._url += piece
        if len(self._url) > MAX_HEADER_BYTES:
            raise header_too_long()
        if self.is_complete:
            raise not_http("Its head does not end with a blank line")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(name) + len(value) > MAX_HEADER_BYTES:
            raise header_too_long()
        if len(self.header_lines) == MAX_HEADERS:
            raise too_many_headers()
        text = value.strip().decode("utf-8", "surrogateescape")
        self.header_lines.append((name.lower().decode(), text))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.method = parser.get_method().decode()
        self.is_http_1_1 = parser.get_http_version() == "1.1"
        self.keeps_alive = parser.should_keep_alive()
        self.is_complete = True

    def on_body(self, _: bytes) -> None:
        raise not_http("Its head does not end with a blank line")


class ChunkDecoder:
    """For one body. Chunk extensions and trailers are dropped as they come."""

    def __init__(self) -> None:
        self._chunks = _Chunks()
        self._parser = httptools.HttpRequestParser(self._chunks)
        self._parser.feed_data(_CHUNKED_HEAD)

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        """The body's bytes, and what follows it once it has ended. Raises `HttpParserError`."""
        chunks, start = self._chunks, 0
        while start < len(data) and not chunks.has_ended:
            end = _next_possible_end(data, start)
            self._parser.feed_data(data[start:end])
            start = end
        body = b"".join(chunks.pieces)
        chunks.pieces.clear()
        return body, data[start:] if chunks.has_ended else None


class _Chunks:
    """The callbacks of a `ChunkDecoder`'s parser."""

    def __init__(self) -> None:
        self.has_ended = False
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append

    def on_message_begin(self) -> None:
        if self.has_ended:
            raise not_http("Its chunks do not end with a blank line")

    def on_message_complete(self) -> None:
        self.has_ended = True


def _next_possible_end(data: bytes, start: int) -> int:
    """A head and a chunked body both end with a blank line, which may begin in an earlier read."""
    if start <= 3:
        if (at := data.find(b"\n", start, 3)) >= 0:
            return at + 1
        start = 0
    at = data.find(b"\r\n\r\n", start)
    return len(data) if at < 0 else at + 4


def _path_and_query(url: str) -> str:
    try:
        parts = urlsplit(f"http://host{url}" if url[0] == "/" else url)
    except ValueError:
        raise not_http("Its URL cannot be read") from None
    return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
