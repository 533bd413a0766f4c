import json

from sharding.launching import assert_passed, checks, launch

import nestsave


def test_two_ranks_save_to_a_bucket(s3, tmp_path):
    results = launch("s3_ranks", 2, tmp_path, s3.url("job"), json.dumps(s3.given))
    assert_passed(results, *checks("s3_ranks"))
    assert len(s3.keys()) == 6 and not s3.uploads()
    nestsave.verify(s3.url("job/checkpoint"), **s3.given)
    assert nestsave.load(s3.url("job/checkpoint"), at="rank", **s3.given) == [0, 1]
