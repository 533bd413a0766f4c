"""Write a recursive parser as generators, and run it with no recursion."""

from collections.abc import Generator
from typing import Any

Call = Generator[Any, Any, Any]


def unwind(call: Call) -> Any:
    """Run a generator in which `yield other_generator` gives the other's result, or raises its error."""
    stack = [call]
    result: Any = None
    failure: Exception | None = None
    while stack:
        try:
            inner = stack[-1].send(result) if failure is None else stack[-1].throw(failure)
        except StopIteration as stop:
            result, failure = stop.value, None
            stack.pop()
        except Exception as error:
            result, failure = None, error
            stack.pop()
        else:
            result, failure = None, None
            stack.append(inner)
    if failure is not None:
        raise failure
    return result


def each(calls: Any) -> Call:
    """The results of several calls, as a list."""
    results = []
    for call in calls:
        results.append((yield call))
    return results
