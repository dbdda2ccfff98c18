"""Rewrites the tables and charts of docs/benchmarks.md that come from the simulated accelerator.

    python benchmarks/simulated_figures.py [jobs] [padded] [long] [error]

It takes about 15 minutes, and needs matplotlib. The sentences that quote these tables, there and in README.md, are
yours to update.
"""

import argparse
import itertools
from pathlib import Path

import long_context
import published_runs
import timeline
import timeline_padded

DOCS = Path(__file__).resolve().parents[1] / "docs"
ENGINES = ["fsdp2+bf16", "truezero", "truezero+auto"]


def jobs():
    results = timeline.compare(timeline.JOBS, ["floor", *ENGINES])
    raced = {job: {name: row for name, row in rows.items() if name != "floor"} for job, rows in results.items()}
    timeline.chart(raced, DOCS / "images/timeline.svg")
    table = []
    for rows in results.values():
        fsdp2, _, ours = found = [rows.get(name) for name in ENGINES]
        cells = [f"{row['step ms']:.0f} ms, {peak(row)}" if row else "" for row in found]
        floor = f"{rows['floor']['step ms']:.0f} ms" if fsdp2 else ""
        table.append([floor, *cells, f"{fsdp2['step ms'] / ours['step ms']:.2f}" if fsdp2 else ""])
    fill("| Job | Differs from `8b-node`", table)


def padded():
    times = {
        job: [timeline.alone(timeline_padded.play, job, engine)[0] for engine in timeline_padded.ENGINES]
        for job in timeline_padded.JOBS
    }
    bars = {"FSDP2 on padded batches": 0, "FSDP2, padding-free": 1, "truezero --fast": -1}
    results = {job.upper(): {name: {"step ms": row[at]} for name, at in bars.items()} for job, row in times.items()}
    timeline.chart(results, DOCS / "images/padded.svg")
    table = [[*(f"{ms:.0f} ms" for ms in row), *(f"{ms / row[-1]:.1f}" for ms in row[:2])] for row in times.values()]
    fill("| Job, 8 rows on each rank", table)


def long():
    results = long_context.simulate()
    long_context.chart(long_context.LAST_MEASURED, results, DOCS / "images/long-context.svg")
    longest = [rows[max(rows)] for rows in results.values()]
    table = [[peak(row), f"{row['reserved GB']:.1f} GB", f"{row['step ms'] / 1e3:,.1f} s"] for row in longest]
    fill("| Settings | Tokens in a sequence", table)


def error():
    fill("| Source | Model", published_runs.table())


def peak(row):
    return f"{row['peak GB']:.1f} GB" + "†" * (not row["fits"])


def fill(header, table):
    """Replace the last cells of each row of the table whose first line begins with `header`."""
    page = DOCS / "benchmarks.md"
    lines = page.read_text().split("\n")
    first = 2 + next(at for at, line in enumerate(lines) if line.startswith(header))
    rows = itertools.takewhile(lambda line: line.startswith("|"), lines[first:])
    for at, (row, cells) in enumerate(zip(rows, table, strict=True), first):
        kept = [cell.strip() for cell in row.split("|")[1 : -1 - len(cells)]]
        lines[at] = "|" + "".join(f" {cell} |" if cell else " |" for cell in [*kept, *cells])
    page.write_text("\n".join(lines))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (jobs, padded, long, error)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: all")
    names = parser.parse_args().parts
    if unknown := set(names) - parts.keys():
        parser.error(f"there is no part called {min(unknown)}")
    for name in names:
        parts[name]()
