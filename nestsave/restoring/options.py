"""The options that say how a file is matched to a target."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self, TypedDict

Rename = Mapping[str, str] | Mapping[re.Pattern[str], str] | Callable[[str], str] | None
Missing = Literal["error", "keep"]
Unexpected = Literal["error", "ignore"]


class Options(TypedDict, total=False):
    rename: Rename
    renumber: bool
    missing: Missing
    unexpected: Unexpected
    cast: bool


@dataclass(frozen=True)
class Matching:
    rename: Rename = None
    renumber: bool = False
    missing: Missing = "error"
    unexpected: Unexpected = "error"
    cast: bool = False

    @classmethod
    def given(cls, function: str, options: Options) -> Self:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
        return cls(**options)

    def __post_init__(self) -> None:
        if self.missing not in ("error", "keep"):
            raise ValueError(f'missing must be "error" or "keep", not {self.missing!r}')
        if self.unexpected not in ("error", "ignore"):
            raise ValueError(f'unexpected must be "error" or "ignore", not {self.unexpected!r}')
        if not (self.rename is None or isinstance(self.rename, Mapping) or callable(self.rename)):
            raise TypeError(f"rename must map patterns to replacements, or be a function, not {self.rename!r}")
        if self.renumber not in (False, True) or self.cast not in (False, True):
            raise TypeError("renumber and cast must be True or False")
