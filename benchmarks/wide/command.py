"""The options of `python -m benchmarks wide`."""

import compileall
import json
import re
import sys
import tempfile
from pathlib import Path

import click

import benchmarks
import nestsave
from benchmarks.harness import Bench
from benchmarks.wide import running
from benchmarks.wide.chart import chart
from benchmarks.wide.rates import rates
from benchmarks.wide.report import ratio, table

_FILE = click.Path(dir_okay=False, path_type=Path)
_RESULTS = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option("--quick", is_flag=True, help="Smaller inputs and fewer repeats.")
@click.option("--only", default="", metavar="REGEX", help="Only the rows whose name holds a match.")
@click.option("--list", "listing", is_flag=True, help="Print the names of the rows, and run nothing.")
@click.option("--repeats", type=click.IntRange(1), help="Runs behind each median: 5, or 3 if quick. Long rows get 3.")
@click.option("--directory", default=".", show_default=True, help="A place on the disk to measure.")
@click.option("--json", "json_path", type=_FILE, help="Write every figure here.")
@click.option("--chart", "chart_path", type=_FILE, help="Draw an SVG chart here.")
@click.option("--against", type=_RESULTS, help="Show the figures of an earlier run's JSON beside these.")
@click.option("--read", multiple=True, type=_RESULTS, help="Report this JSON, and run nothing. Repeat it to join runs.")
def wide(
    quick: bool,
    only: str,
    listing: bool,
    repeats: int | None,
    directory: str,
    json_path: Path | None,
    chart_path: Path | None,
    against: Path | None,
    read: tuple[Path, ...],
) -> None:
    """Time every feature beside its best peer, and print a Markdown table with the worst row first."""
    names = [name for *_, jobs in running.plan(only, quick=quick) for name in jobs]
    if not names and not read:
        raise click.UsageError(f"no row matches {only!r}; --list shows them")
    if listing:
        click.echo("\n".join(names))
        return
    results = _joined(read, only) if read else _measured(only, quick, repeats or (3 if quick else 5), directory)
    if json_path:
        json_path.write_text(json.dumps(results, indent=1))
    click.echo(table(results, json.loads(against.read_text()) if against else None), nl=False)
    if chart_path:
        chart_path.write_text(chart(results), encoding="utf-8")
    sys.exit(int(any("error" in row for row in results["rows"])))


def _joined(paths: tuple[Path, ...], only: str) -> dict:
    """Where runs overlap, the later one counts."""
    runs = [json.loads(path.read_text()) for path in paths]
    rows = {row["name"]: row for run in runs for row in run["rows"] if re.search(only, row["name"])}
    return runs[-1] | {"rows": list(rows.values())}


def _measured(only: str, quick: bool, repeats: int, directory: str) -> dict:
    for package in (nestsave, benchmarks):
        compileall.compile_dir(package.__path__[0], quiet=1)  # as installing does
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=directory) as scratch:
        bench, rows = Bench(Path(scratch).absolute(), repeats), []
        for row in running.measure(bench, only, quick=quick):
            rows.append(row)
            outcome = row.get("error") or f"{ratio(row):.2f}x"
            click.echo(f"{row['wall_seconds']:5.1f} s  {row['name']}  {outcome}", err=True)
        return {"rates": rates(bench, (128 if quick else 512) << 20), "rows": rows}
