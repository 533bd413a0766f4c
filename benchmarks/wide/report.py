"""The measured rows as Markdown, worst first."""

from typing import Any

from benchmarks.harness import OURS

Row = dict[str, Any]
FLOOR_SECONDS = 0.01
_STEEP = 12  # ten times, and the noise of two medians
_LEGEND = """\
A ratio is the peer's time over nestsave's, so under 1 is a loss. Times are in ms, and reads are from a warm cache.

- **Same guarantees** is the fastest peer that runs no code from the file, made to checksum, sync and commit by a
  rename, and to verify on load. **Bold** marks a loss to it in a row over 10 ms.
- **Same work** also admits pickle, and a baseline where no peer does the job or can hold the input. The rows are sorted
  by it. **As is** adds only `fsync` to the same contenders.
- **Growth** is nestsave's time over its time on a tenth of the input, with that of the same-work peer in brackets.
- **Memory** is the peak above the start of the call, with its result and mapped pages; for a command it is the whole
  process. Memory and file size are nestsave's, then the same-work peer's.
- A model's percentage is a sample of its tensors, or copies of them. `save again` follows a save of the same
  structure, as a run's checkpoints do, and so do the steps of a History."""


def ratio(row: Row, peer: str = "same_work") -> float:
    return row[peer]["seconds"] / row[OURS]["seconds"]


def ranked(rows: list[Row]) -> list[Row]:
    return sorted((row for row in rows if "error" not in row), key=ratio)


def _ms(figures: Row) -> str:
    milliseconds = figures["seconds"] * 1e3
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def _peer(figures: Row) -> str:
    return f"{figures['name']} {_ms(figures)}"


def is_timed(row: Row) -> bool:
    """Whether the floor applies: the row has a safe peer, and is not too brief to matter."""
    return bool(row.get("safe")) and max(row[OURS]["seconds"], row["safe"]["seconds"]) > FLOOR_SECONDS


def _megabytes(row: Row, key: str) -> str:
    sizes = [row[side][key] for side in (OURS, "same_work")]
    return "" if None in sizes else " / ".join(f"{size / 1e6:,.{2 if size < 1e7 else 0}f}" for size in sizes)


def _growths(rows: list[Row]) -> dict[str, tuple[float, float]]:
    by_size = {(row["job"], row["kind"], row["library"], row["count"]): row for row in rows}
    return {
        row["name"]: tuple(row[side]["seconds"] / tenth[side]["seconds"] for side in (OURS, "same_work"))
        for (*series, count), row in by_size.items()
        if (tenth := by_size.get((*series, count / 10)))
    }


def table(results: Row, earlier: Row | None = None) -> str:
    rows = ranked(results["rows"])
    growths = _growths(rows)
    before = {row["name"]: f"{_ms(row[OURS])}, {ratio(row):.2f}" for row in ranked(earlier["rows"] if earlier else [])}
    timed = list(filter(is_timed, rows))
    missed = [row["name"] for row in timed if ratio(row, "safe") < 1]
    head = ["Row", "nestsave", "Same guarantees", "Ratio", "Same work", "Ratio", "As is", "Ratio", "Growth"]
    head += ["Memory, MB", "File, MB"]
    lines = [[*head, *["Earlier: ms, ratio"] * bool(earlier)]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        name = row["name"]
        lines.append(
            [
                name,
                _ms(row[OURS]),
                _peer(row["safe"]) if row.get("safe") else "none",
                ("**{:.2f}**" if name in missed else "{:.2f}").format(ratio(row, "safe")) if row.get("safe") else "",
                _peer(row["same_work"]),
                f"{ratio(row):.2f}",
                _peer(row["as_is"]),
                f"{ratio(row, 'as_is'):.2f}",
                "{:.1f} ({:.1f})".format(*growths[name]) if name in growths else "",
                _megabytes(row, "peak_bytes"),
                _megabytes(row, "file_bytes"),
                *[before.get(name, "")] * bool(earlier),
            ]
        )
    doubled = sum(ratio(row, "safe") >= 2 for row in timed)
    long = [row for row in rows if max(row[OURS]["seconds"], row["same_work"]["seconds"]) > FLOOR_SECONDS]
    notes = [
        f"Of {len(rows)} rows, {len(timed)} are over 10 ms and have a peer with the same guarantees. nestsave is slower"
        f" in {len(missed)} of those, and twice as fast in {doubled}.",
        f"With pickle and the baselines, it is slower in {sum(ratio(row) < 1 for row in long)} of {len(long)}.",
        *(f"Rate of {name}: {rate / 1e9:.2f} GB/s" for name, rate in results["rates"].items()),
        *(f"Grows {ours:.1f} times: {name}" for name, (ours, _) in growths.items() if ours > _STEEP),
        *(f"FAILED: {row['name']}: {row['error']}" for row in results["rows"] if "error" in row),
    ]
    blocks = ["\n".join(f"- {note}" for note in notes), _LEGEND, "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(blocks) + "\n"
