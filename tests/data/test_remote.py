"""Downloads from a web server of the test's own."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest
from support import prepared

from shoestring import InputError
from shoestring.errors import ShoestringError

PIECE, PIECES = b"A slow text. ", 8


class Handler(BaseHTTPRequestHandler):
    """Answers /STATUS/PAUSE/NAME, with that many seconds before each piece of the text."""

    def do_HEAD(self):
        self.send_response(int(self.path.split("/")[1]))
        self.send_header("Content-Length", str(len(PIECE) * PIECES))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for _ in range(PIECES):
            time.sleep(float(self.path.split("/")[2]))
            self.wfile.write(PIECE)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client may hang up
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_may_take_any_time(site, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))
    assert prepared(f"{site}/200/0.1/a.txt")[1] == [PIECE.decode() * PIECES]


def test_a_silent_server_is_given_up(site, monkeypatch):
    monkeypatch.setattr("shoestring.readers.remote._PATIENCE", 0.2)
    with pytest.raises(ShoestringError, match=r"Cannot read .*Timeout"):
        prepared(f"{site}/200/2/a.txt")


@pytest.mark.parametrize(
    ("status", "message"),
    [(404, "Cannot find"), (403, "answered 403"), (503, "answered 503.*try again")],
)
def test_a_failing_server_is_not_taken_for_a_wrong_address(site, status, message):
    with pytest.raises(ShoestringError, match=message) as caught:
        prepared(f"{site}/{status}/0/a.txt")
    assert isinstance(caught.value, InputError) == (status == 404)
