"""Turn names and numbers from a file into short text that is safe to print."""


def plain(text: str, limit: int | None = 200) -> str:
    """Show control characters as escapes, and cut the middle out of text that is longer than `limit`."""
    text = text if limit is None else shortened(text, limit)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, limit: int) -> str:
    return f"{text[: limit // 2]}…{text[-(limit // 2) :]}" if len(text) > limit else text


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def listing(names: list[str], limit: int = 5, total: int = 0) -> str:
    rest = max(total, len(names)) - limit
    return ", ".join(names[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
