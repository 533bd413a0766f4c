import pickle
import re
import traceback
import zipfile
from pathlib import Path

import pytest

import nestsave
from nestsave.store import places
from nestsave.store.credentials import scrubbed


@pytest.fixture(params=["local", "memory", "s3"])
def directory(request, tmp_path):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return places.of(s3.url("a/b/"), s3.options)
    return places.of(f"{'memory:/' * (request.param == 'memory')}{tmp_path}/a/b/")


def test_every_kind_of_place_behaves_alike(directory):
    file = directory.join("x.nest")
    assert (directory.exists(), directory.is_directory(), directory.names(), file.exists()) == (False, False, [], False)
    directory.make_directory()
    nestsave.save(file, 1)
    assert (directory.is_directory(), directory.is_file(), file.is_directory(), file.is_file()) == (1, 0, 0, 1)
    assert (file.basename, file.parent().names(), file.names(), file.fetch(1, 5)) == ("x.nest", ["x.nest"], [], b"NEST")
    before = directory.files()["x.nest"]
    nestsave.save(file, 2)
    assert directory.files(re.compile(r"x\..*"))["x.nest"].version != before.version
    assert (before.size, directory.files(re.compile("x"))) == (file.status().size, {})
    assert nestsave.load(pickle.loads(pickle.dumps(file))) == 2
    with pytest.raises(FileExistsError):
        file.make_directory()
    file.remove()
    file.remove()
    assert directory.names() == []


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/a@b/c.nest", None),
        ("s3://bucket/c.nest?versionId=3", None),
        ("abfs://container@account.invalid/c.nest", None),
        ("hf://owner/model@main/c.nest", None),
        ("https://host.invalid:8080/a@b", None),
        ("sftp://me:hunter2@host.invalid/c.nest", "sftp://***@host.invalid/c.nest"),
        ("sftp://me:hun@ter2@host.invalid:22/c", "sftp://***@host.invalid:22/c"),
        ("s3://KEYID:sec/ret+@bucket/c.nest", "s3://***@bucket/c.nest"),
        ("https://token@host.invalid/c.nest?sig=abc&x=1", "https://***@host.invalid/c.nest?***"),
        ("zip://c.nest::https://me:pw@host.invalid/a.zip?sig=abc", "zip://c.nest::https://***@host.invalid/a.zip?***"),
    ],
)
def test_a_name_holds_no_credentials(url, shown):
    place = places.of(url, {"secret": "hunter2"})
    assert (str(place), repr(place)) == (shown or url, repr(shown or url))


def test_a_message_holds_no_credentials():
    options = {"client_kwargs": {"aws_secret_access_key": "one\\two", "region_name": "north"}, "auth": ("me", b"three")}
    message = r"north: 'one\\two', three, fo ur, five5 at http://me:six@host.invalid/"
    found = scrubbed(message, "ftp://me:fo%20ur@host.invalid/a?sig=five5", options)
    assert found == "north: '***', ***, ***, *** at http://***@host.invalid/"


def test_options_that_a_store_refuses(s3):
    with pytest.raises(OSError, match=f"TypeError.*sekret.*{s3.url()}") as caught:
        nestsave.load(s3.url(), storage_options=s3.options | {"sekret": "hunter" + "2"})
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_what_is_no_usable_url():
    with pytest.raises(ValueError, match=r"^nowhere://a: Protocol not known"):
        nestsave.load("nowhere://a")
    with pytest.raises(ValueError, match="give a URL as a str"):
        nestsave.History(Path("memory://run"))
    with pytest.raises(TypeError, match="storage_options must be a mapping, not str"):
        nestsave.load("memory://a", storage_options="anon")
    assert places.of("runs/12:30/a.nest").is_local and places.of("C://runs").is_local


def test_a_chained_url_with_options_by_protocol(s3, path, tmp_path):
    nestsave.save(path, [1, 2])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "inner.nest")
    s3.other.put_file(tmp_path / "a.zip", s3.url("a.zip"))
    options = {"s3": s3.options, "gs": {"token": "unused"}}
    assert nestsave.load(f"zip://inner.nest::{s3.url('a.zip')}", storage_options=options) == [1, 2]
