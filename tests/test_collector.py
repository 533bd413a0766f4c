import gc

import pytest
from support import run

import nestsave


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_by_an_error(again, enabled):
    gc.enable() if enabled else gc.disable()
    try:
        again([{"a": 1}])
        with pytest.raises(nestsave.UnsupportedTypeError):
            again([object()])
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_child_forked_during_a_pause_collects():
    code = """
    import gc, os
    from nestsave import collector
    with collector.paused():
        if not os.fork():
            os._exit(gc.isenabled())
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(code).stdout == "1\n"
