import pytest
from support import assert_same, weights

import nestsave
from nestsave import CorruptFileError, History


def state(step):
    return {"frozen": weights(500_000), "head": weights(50_000, seed=step), "step": step}


@pytest.mark.parametrize("incremental", [False, True])
def test_a_history_keeps_and_resumes(s3, incremental):
    options = {"keep_last": 2, "keep_best": ("loss", "min", 1), "incremental": incremental, **s3.given}
    with History(s3.url("run"), **options) as history:
        assert (history.steps(), history.latest()) == ([], None)
        for step, loss in enumerate([5, 1, 4, 3, 2]):
            (history.save_async if step % 2 else history.save)(step, state(step), {"loss": loss})
    resumed = History(s3.url("run/"), **options)
    assert (resumed.steps(), resumed.latest(), resumed.best()) == ([1, 3, 4], 4, 1)
    assert_same(resumed.load(), state(4))
    resumed.load_into(target := state(9), step=1)
    assert_same(target, state(1))
    assert str(resumed.path(3)) == s3.url("run/step-00000003.nest")
    assert_same(nestsave.load(resumed.path(3)), state(3))
    # Step 0 wrote the frozen tensor, and each kept step its own head.
    assert len(s3.keys()) == (7 if incremental else 3)
    assert s3.other.du(s3.name) < (3e6 if incremental else 7e6)
    with pytest.raises(FileNotFoundError, match="has the steps 4, 3, 1"):
        resumed.load(2)


def test_a_history_sees_what_another_process_does(s3):
    history = History(s3.url("run"), **s3.given)
    for step in (1, 2, 3):
        history.save(step, state(step))
    assert history.steps() == [1, 2, 3]
    with s3.requests() as seen:
        history.latest()
    assert len(seen) == 1
    s3.other.rm_file(s3.url("run/step-00000001.nest"))
    s3.other.pipe_file(s3.url("run/step-00000003.nest"), b"")
    assert history.steps() == [2, 3]
    with pytest.raises(CorruptFileError, match="The newest good step is 2"):
        history.load()


def test_a_failed_step_leaves_no_data_file(s3):
    history = History(s3.url("run"), incremental=True, keep_last=1, **s3.given)
    history.save(1, state(1))
    before = s3.keys()
    s3.server.before = lambda request: request.method == "PUT" and request.path.endswith(".nest") and 403
    with pytest.raises(PermissionError, match="step-00000002"):
        history.save(2, state(2))
    assert s3.keys() == before
    assert_same(history.load(), state(1))


def test_a_listing_that_fails_is_not_an_empty_history(s3):
    s3.server.before = lambda _: 403
    with pytest.raises(PermissionError):
        History(s3.url("run"), **s3.given).latest()


def test_a_missing_data_file_is_named_and_written_again(s3):
    history = History(s3.url("run"), incremental=True, **s3.given)
    history.save(1, state(1))
    s3.other.rm_file(s3.url(data := s3.keys()[0]))
    with pytest.raises(CorruptFileError, match=f"its data file {data.removeprefix('run/')} is missing"):
        history.load()
    history.save(2, state(1))
    assert_same(history.load(), state(1))
