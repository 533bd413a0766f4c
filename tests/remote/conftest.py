"""A moto server on 127.0.0.1, which notes each request and can be told to fail some."""

import logging
import os
import tempfile
import threading
import uuid
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import s3fs
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

SECRET = "dummy/Secret+0123456789"


class Seen(NamedTuple):
    method: str
    path: str
    sent: int


class Server:
    def __init__(self):
        self._moto = create_backend_app("s3")
        self._turn = threading.Lock()  # moto's objects are not safe to replace while another thread reads them
        self.seen, self.before = [], None

    def __call__(self, environ, start_response):
        request = Request(environ, shallow=True)
        if self.before and (refusal := self.before(request)):
            code = "AccessDenied" if refusal == 403 else "InvalidRequest"
            body = f"<Error><Code>{code}</Code><Message>Refused for {SECRET}</Message></Error>"
            Request(environ).get_data()
            response = Response(body, refusal)
        else:
            with self._turn:
                response = Response.from_app(self._moto, environ, buffered=True)
        self.seen.append(Seen(request.method, request.path, len(response.get_data()) * (request.method == "GET")))
        return response(environ, start_response)


@contextmanager
def serving(application):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


class Bucket:
    def __init__(self, server, endpoint):
        self.server, self.name = server, uuid.uuid4().hex
        self.options = {"endpoint_url": endpoint, "key": "dummy-key", "secret": SECRET}
        self.given = {"storage_options": self.options}
        # Another client, with no cache in common, like another process.
        self.other = s3fs.S3FileSystem(**self.options, use_listings_cache=False)
        self.other.mkdir(self.name)

    def url(self, key="state.nest"):
        return f"s3://{self.name}/{key}"

    def keys(self):
        return sorted(key.removeprefix(f"{self.name}/") for key in self.other.find(self.name))

    def uploads(self):
        return self.other.list_multipart_uploads(self.name)

    @contextmanager
    def requests(self):
        self.server.seen = seen = []
        yield seen
        self.server.seen = []


@pytest.fixture(scope="session")
def moto():
    with serving(server := Server()) as endpoint:
        yield server, endpoint


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.fixture
def s3(moto, scratch, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto[1])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield Bucket(*moto)
    moto[0].before = None
    assert not [path.name for path in scratch.iterdir() if "nestsave" in path.name]


@pytest.fixture
def multipart(monkeypatch):
    """Has s3fs upload in the smallest parts that S3 allows, one at a time."""
    monkeypatch.setattr(s3fs.core, "calculate_chunksize", lambda *_, **__: 5 << 20)
    return {"max_concurrency": 1}


@pytest.fixture(params=[True, False], ids=["ranges", "no ranges"])
def web(request, tmp_path):
    """The address of `tmp_path` on a web server, which wants a token."""

    @Request.application
    def application(asked):
        if asked.args.get("token") != "right-token":
            return Response(status=403)
        if not (file := tmp_path / asked.path.lstrip("/")).is_file():
            return Response(status=404)
        response = Response(data := file.read_bytes())
        return response.make_conditional(asked, True, len(data)) if request.param else response

    with serving(application) as address:
        yield address
