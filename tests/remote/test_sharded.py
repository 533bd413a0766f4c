import json

import pytest
from sharding.launching import assert_passed, checks, launch
from support import assert_same, weights

import nestsave


def test_two_ranks_save_to_a_bucket(s3, tmp_path):
    results = launch("s3_ranks", 2, tmp_path, s3.url("job"), json.dumps(s3.given))
    assert_passed(results, *checks("s3_ranks"))
    assert len(s3.keys()) == 6 and not s3.uploads()
    nestsave.verify(s3.url("job/checkpoint"), **s3.given)
    assert nestsave.load(s3.url("job/checkpoint"), at="rank", **s3.given) == [0, 1]


def test_opening_a_directory_takes_few_requests_and_no_right_to_list(s3):
    nestsave.save_sharded(s3.url("job"), state := {f"w{n}": weights(99, seed=n) for n in range(5000)}, **s3.given)
    with s3.requests() as seen:
        nestsave.open(s3.url("job"), **s3.given).close()
    assert len(seen) <= 4
    s3.server.before = lambda request: "/job/" not in request.path and 403
    assert_same(nestsave.load(s3.url("job"), **s3.given), state)


def test_a_directory_on_a_web_server(web, tmp_path):
    nestsave.save_sharded(tmp_path / "job", state := weights(9999))
    assert_same(nestsave.load(f"{web}/job?token=right-token"), state)


@pytest.mark.parametrize("failing", [".nestdata", "root.nest"])
def test_a_failed_upload_keeps_the_old_checkpoint(s3, failing):
    nestsave.save_sharded(s3.url("job"), old := weights(9999), **s3.given)
    before = s3.keys()
    s3.server.before = lambda request: request.method == "PUT" and request.path.endswith(failing) and 403
    with pytest.raises(PermissionError, match=failing):
        nestsave.save_sharded(s3.url("job"), old + 1, **s3.given)
    assert s3.keys() == before
    assert_same(nestsave.load(s3.url("job"), **s3.given), old)


def test_a_replaced_checkpoint_is_not_called_damaged(s3):
    nestsave.save_sharded(s3.url("job"), {"w": weights(9999)}, **s3.given)
    with nestsave.open(s3.url("job"), **s3.given) as unread, nestsave.open(s3.url("job"), **s3.given) as begun:
        begun["w"][0]
        nestsave.save_sharded(s3.url("job"), {"w": weights(9999, seed=1)}, **s3.given)
        for file in (unread, begun):
            with pytest.raises(OSError, match="replaced while it was being read"):
                file["w"][-1]


def test_a_file_and_a_directory_never_share_a_name(s3):
    nestsave.save(s3.url("file"), 1, **s3.given)
    nestsave.save_sharded(s3.url("job"), 1, **s3.given)
    with pytest.raises(FileExistsError):
        nestsave.save_sharded(s3.url("file"), 2, **s3.given)
    with pytest.raises(IsADirectoryError):
        nestsave.save(s3.url("job"), 2, **s3.given)
