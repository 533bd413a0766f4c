import late_cupy
from support import assert_same, weights
from tensors.test_staging import cupy  # noqa: F401  (the fixture that puts the stand-in in place)

import nestsave


def test_cupy_arrays_are_filled_in_place_or_made_on_their_device(path):
    nestsave.save(path, [weights(300_000)])
    with late_cupy.Device(1):
        target = late_cupy.asarray(weights(300_000, seed=1))
    (made,) = nestsave.load(path, like=[target])
    assert made.device.id == 1
    assert_same([made.values, target.values], [weights(300_000), weights(300_000, seed=1)])
    nestsave.load_into(path, [target])
    assert_same(target.values, weights(300_000))
