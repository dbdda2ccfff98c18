"""Writes the manual's tables of keys: `python -m truezero.config.tables docs/reference/keys.md`."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from truezero.config.keys import Block, Key, Verdict
from truezero.config.recipes import OptimizerRecipe, Recipe, ScheduleRecipe
from truezero.config.review import all_keys
from truezero.config.settings import Settings

MARKER = "<!-- The rest is generated: python -m truezero.config.tables docs/reference/keys.md -->"

_RECIPES: dict[str, type[Recipe]] = {"optimizer": OptimizerRecipe, "scheduler": ScheduleRecipe}


def with_current_tables(page: str) -> str:
    """`page` with all that follows the marker written afresh."""
    sections = [
        _section("Keys that work", ("Key", "Default", "What it does"), _working_rows(Settings, "")),
        _section("Optimizer and scheduler params", ("Type", "Params"), _param_rows()),
        _section("Keys that have no effect", ("Block", "Keys", "Why"), _other_rows(Verdict.NO_EFFECT)),
        _section("Keys that give a warning when switched on", ("Block", "Keys", "Why"), _other_rows(Verdict.IGNORED)),
        _section("Keys that are refused when switched on", ("Block", "Keys", "Why"), _other_rows(Verdict.REFUSED)),
    ]
    return "\n\n".join([page.partition(MARKER)[0].rstrip(), MARKER, *sections]) + "\n"


def _section(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return f"## {title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _working_rows(block: type[Block], prefix: str) -> Iterator[tuple[str, str, str]]:
    for key in block.declared_keys({}):
        if key.field is None:
            continue
        name, *others = key.names
        note = f"{key.note} Also spelt {_code(others)}.".strip() if others else key.note
        default = block.model_fields[key.field].default
        shown = "no limit" if default == sys.maxsize else ""
        if not shown and isinstance(default, int | float | str):
            shown = f"`{json.dumps(default)}`"
        if note:
            yield f"`{prefix}{name}`", shown, note
        if key.block:
            yield from _working_rows(key.block, f"{prefix}{name}.")


def _param_rows() -> Iterator[tuple[str, str]]:
    for recipe in _RECIPES.values():
        for name, params in recipe.params_of.items():
            yield f"`{name}`", _code(params.model_fields)


def _keys_with_params() -> Iterator[tuple[str, Key]]:
    yield from all_keys()
    for name, recipe in _RECIPES.items():
        for params in recipe.params_of.values():
            yield from all_keys(params, f"{name}.params.")


def _other_rows(verdict: Verdict) -> Iterator[tuple[str, str, str]]:
    for prefix, key in sorted(dict.fromkeys(_keys_with_params()), key=lambda entry: entry[0]):
        if key.verdict is verdict:
            yield f"`{prefix[:-1]}`" if prefix else "top level", _code(key.names), key.note
    if verdict is Verdict.REFUSED:
        for name, recipe in _RECIPES.items():
            for types, reason in recipe.lacking.items():
                yield f"`{name}`", f"`type` {_code(types.split())}", f"{reason[0].upper()}{reason[1:]}."


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
