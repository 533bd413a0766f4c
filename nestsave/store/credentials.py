"""Keep the credentials in a URL and in its storage options out of messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_HIDDEN = "***"
# A password may hold a slash, but a number before one is a port. What Azure puts before the @ is a container.
_USER = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)(?:[^/@:\s]*:(?!\d+/|:\w+:[:/])[^@\s]*@)?(?:[^/\s]*@)?(?<=@)")
_QUERY = re.compile(r"(://[^?\s]*\?)(?!versionId=[^&\s]*(?:\s|$))((?:(?!::)[^\s'\"])+)")
_PUBLIC_OPTION = re.compile(r"endpoint(_url)?|region(_name)?|host|profile|project|(target_)?protocol|cache_storage")
_SHORTEST = 4  # hiding anything shorter would only garble a message


def without_credentials(text: str) -> str:
    """Hide the user, the password and the query of each URL in some text."""
    return _QUERY.sub(rf"\1{_HIDDEN}", _USER.sub(f"{_HIDDEN}@", text))


def scrubbed(message: str, url: str, options: Mapping[str, Any]) -> str:
    """What a library said, without any value that may be a credential."""
    parts = [part for user in _USER.findall(url) for part in user[:-1].split(":", 1)]
    parts += [pair.partition("=")[2] for _, query in _QUERY.findall(url) for pair in query.split("&")]
    values = {*parts, *map(unquote, parts), *_values(options)}
    for secret in sorted(values | {repr(value)[1:-1] for value in values}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            message = message.replace(secret, _HIDDEN)
    return without_credentials(message)


def _values(options: Mapping[str, Any]) -> Iterator[str]:
    waiting: list[Any] = [options]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Mapping):
            waiting += [inner for key, inner in value.items() if not _PUBLIC_OPTION.fullmatch(str(key))]
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, str | bytes):
            yield value if isinstance(value, str) else value.decode(errors="replace")
