"""`truezero check`: what each key of a config does here."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from truezero.errors import ConfigError

_COLOURS = {"works": "green", "no effect": "dim", "ignored": "yellow", "refused": "bold red"}


def check(config: Annotated[Path, typer.Argument(help="A DeepSpeed config, or a YAML file of accelerate's.")]) -> None:
    """Say what each key of a config does here. Exits with 1 if one is refused."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from truezero.cli import accelerate_yaml
    from truezero.config import read_config
    from truezero.config.keys import Verdict
    from truezero.config.review import review

    try:
        translation = accelerate_yaml.translate(config) if accelerate_yaml.is_accelerates(config) else None
        settings, findings = review(read_config(translation.config if translation else config))
    except ConfigError as error:
        typer.echo(f"error: {_printable(str(error))}", err=True)
        raise typer.Exit(1) from None

    if translation and translation.is_new and settings:
        typer.echo(f"The closest config. Save it as {accelerate_yaml.CONFIG_FILE}:")
        typer.echo("\n\n".join([json.dumps(translation.config, indent=2), *translation.notes]))
        return

    console = Console()
    if not console.is_terminal:
        console.width = 400  # One line a key, for grep.
    table = Table(
        *(Column(title, overflow="fold") for title in ("Key", "Value")), Column("Here", no_wrap=True), "Note", box=None
    )
    for finding in sorted(findings, key=lambda finding: -list(Verdict).index(finding.verdict)):
        path = _printable(finding.path)
        table.add_row(
            Text(path.replace(".", ".\n  ") if len(path) > console.width // 3 else path),
            Text(finding.shown_value),
            Text(finding.verdict, _COLOURS[finding.verdict]),
            Text(finding.note.replace("`", "")),
        )
    console.print(table)

    counts = Counter(finding.verdict for finding in findings)
    tally = ", ".join(f"{verdict}: {counts[verdict]}" for verdict in Verdict)
    typer.echo(f"\n{'Refused' if settings is None else 'Accepted'} ({tally}).")
    if settings is None:
        raise typer.Exit(1)
    for note in translation.notes if translation else ():
        typer.echo(note)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
