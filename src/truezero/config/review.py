"""Goes through a config key by key, and says what becomes of each."""

import difflib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from truezero.config.auto import HARMLESS, is_auto, judge_auto, precision_is_auto
from truezero.config.blocks import TORCH_NAMES
from truezero.config.keys import Block, Key, Verdict, switched_on
from truezero.config.reading import ConfigSource, read_config
from truezero.config.settings import Settings
from truezero.errors import ConfigError
from truezero.log import warn_once

_NEAR_MISS = 0.8  # difflib's ratio for two swapped letters in "stage".
_MOST_UNKNOWN_KEYS = 500  # Per block, since the search for near misses is slow.
_ABSENT = object()
_AnyBlock = TypeVar("_AnyBlock", bound=Block)


@dataclass(frozen=True)
class KeyReport:
    path: str
    value: Any
    verdict: Verdict
    note: str

    @property
    def shown_value(self) -> str:
        if self.value is _ABSENT:
            return ""
        if isinstance(self.value, Mapping):
            return "{...}" if self.value else "{}"
        text = json.dumps(self.value, default=str)
        return text if len(text) <= 60 else f"{text[:57]}..."

    def __str__(self) -> str:
        subject = f"{self.path} = {self.shown_value}" if self.shown_value else self.path
        return f"{subject}: {self.note}" if subject else self.note


def load_settings(source: ConfigSource | Settings) -> Settings:
    """Reads and checks a config. Raises one `ConfigError` that lists all that is wrong with it."""
    if isinstance(source, Settings):
        return source
    settings, findings = review(read_config(source))
    if settings is None:
        problems = "".join(f"\n  {finding}" for finding in findings if finding.verdict is Verdict.REFUSED)
        raise ConfigError(f"The config cannot be used:{problems}")
    for finding in findings:
        if finding.verdict is Verdict.IGNORED:
            warn_once(f"config: {finding}")
    return settings


def review(config: Mapping[str, Any]) -> tuple[Settings | None, list[KeyReport]]:
    """The settings, unless something is refused, and a finding for each key."""
    config = dict(config)
    if isinstance(config.get("zero_optimization"), bool):  # DeepSpeed's first format.
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    if config.get("gradient_clipping", _ABSENT) is None:  # What Trainer writes for max_grad_norm=None.
        config["gradient_clipping"] = 0
    if isinstance(audit := config.get("audit"), Mapping) and audit.get("enabled") is None:
        config["audit"] = {**audit, "enabled": True}
    experts = config.get("expert_parallel", True)
    switch = experts.get("enabled", experts.get("autoep_size")) if isinstance(experts, Mapping) else experts
    if not switched_on(experts) and not is_auto(switch):  # Whatever else it says has no effect then.
        config["expert_parallel"] = {"enabled": False}
    _merge_bf16_blocks(config)
    findings: dict[str, KeyReport] = {}
    settings = _review_block(Settings, config, "", findings)
    asked = settings.data_types.param_dtype if settings else None
    if settings and asked and asked != settings.dtype_name and not precision_is_auto(config, settings):
        dtype = TORCH_NAMES[settings.dtype_name]
        note = f"The fp16 and bf16 blocks make the weights torch.{dtype}. Change those, or remove this key."
        findings["data_types.param_dtype"] = KeyReport("data_types.param_dtype", asked, Verdict.REFUSED, note)
    refused = any(finding.verdict is Verdict.REFUSED for finding in findings.values())
    return None if refused else settings, list(findings.values())


def _merge_bf16_blocks(config: dict[str, Any]) -> None:
    """Merge `bf16` and `bfloat16` if they agree. accelerate adds the first to a config that has the second."""
    new, old = config.get("bf16"), config.get("bfloat16")
    if not (isinstance(new, Mapping) and isinstance(old, Mapping)):
        return
    if all(_agree(new[name], old[name]) for name in new if name in old):
        config["bf16"] = config["bfloat16"] = {**old, **new}


def all_keys(block: type[Block] = Settings, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Every declared key with the prefix of its path, each block before its keys."""
    for key in block.declared_keys({}):
        yield prefix, key
        if key.block:
            yield from all_keys(key.block, f"{prefix}{key.names[0]}.")


def _review_block(
    block: type[_AnyBlock], given: Mapping[str, Any], prefix: str, findings: dict[str, KeyReport]
) -> _AnyBlock | None:
    def record(name: str, verdict: Verdict, note: str) -> None:
        path = f"{prefix}{name}".removesuffix(".")
        findings[path] = KeyReport(path, given.get(name, _ABSENT), verdict, note)

    keys = {name: key for key in block.declared_keys(given) for name in key.names}
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    if len(given) > _MOST_UNKNOWN_KEYS:
        given = {name: value for name, value in given.items() if not _is_comment(str(name))}
        if len(unknown := [name for name in given if name not in keys]) > _MOST_UNKNOWN_KEYS:
            note = f"One of {len(unknown):,} unknown keys. Check that this is the config you meant."
            record(unknown[0], Verdict.REFUSED, note)
            return None
    for name, value in given.items():
        key = keys.get(name)
        if key is None:
            record(name, *_judge_unknown(str(name), value, keys, prefix))
        elif key.field is None:
            record(name, *_judge_unused(key, value))
        elif value is None:
            record(name, Verdict.WORKS, f"{key.note} The default.".strip())
        elif is_auto(value):
            verdict, note = judge_auto(prefix + key.names[0])
            record(name, verdict, f"{key.note} {note}".strip() if verdict is Verdict.WORKS else note)
        elif (winner := next(n for n in key.names if not _is_default(given.get(n)))) != name:
            record(name, *_judge_second_spelling(key, prefix, winner, given[winner], value))
        elif key.block is None:
            record(name, Verdict.WORKS, key.note)
            values[key.field], spellings[key.field] = value, name
        elif not isinstance(value, Mapping):
            record(name, Verdict.REFUSED, "Should be a block of keys in braces.")
        elif value and (inner := _review_block(key.block, value, f"{prefix}{name}.", findings)):
            values[key.field], spellings[key.field] = inner, name
    for name, key in keys.items():
        if name in block.needed_keys and given.get(name) is None:
            record(name, Verdict.REFUSED, "Is missing. Add it.")
        elif key.block and key.block.needed_keys and not given.get(name):
            record(name, Verdict.REFUSED, f"Must give {' and '.join(key.block.needed_keys)}.")
    try:
        return block.model_validate(values)
    except ValidationError as invalid:
        for error in reversed(invalid.errors()):  # The first error for a key is the plainest.
            field = str(error["loc"][0]) if error["loc"] else ""
            message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            message = "Is missing. Add it" if error["type"] == "missing" and len(error["loc"]) == 1 else message
            record(spellings.get(field, field), Verdict.REFUSED, f"{message[0].upper()}{message[1:]}.")
        return None


def _is_default(value: Any) -> bool:
    return value is None or is_auto(value)


def _agree(first: Any, second: Any) -> bool:
    return first == second or (isinstance(first, str | bool) and str(first).lower() == str(second).lower())


def _judge_second_spelling(key: Key, prefix: str, winner: str, kept: Any, value: Any) -> tuple[Verdict, str]:
    other = f"{prefix}{winner}, another spelling of the same key"
    if _agree(kept, value):
        return Verdict.NO_EFFECT, f"Repeats {other}."
    if prefix + key.names[0] in HARMLESS or (key.block and not switched_on(value)):
        return Verdict.IGNORED, f"Overridden by {other}."
    return Verdict.REFUSED, f"Contradicts {other}. Keep only {winner}."


def _judge_unused(key: Key, value: Any) -> tuple[Verdict, str]:
    if key.verdict is not Verdict.NO_EFFECT and (_is_default(value) or not key.asks_for_feature(value)):
        return Verdict.NO_EFFECT, "Asks for nothing that truezero lacks."
    return key.verdict, key.note


def _is_comment(name: str) -> bool:
    plain = name.strip().lower()
    return plain.startswith(("_", "-", "#", "//", "$")) or plain in ("comment", "comments")


@functools.cache
def _working_keys() -> list[tuple[str, str]]:
    """The path and the last name of each spelling of each key that works."""
    return [(f"{at}{spelling}", spelling) for at, key in all_keys() if key.field for spelling in key.names]


def _judge_unknown(name: str, value: Any, siblings: Mapping[str, Key], prefix: str) -> tuple[Verdict, str]:
    if _is_comment(name):
        return Verdict.NO_EFFECT, "A comment."
    plain = name.strip().lower().replace("-", "_")
    # Suggest another block only if just one block has this key. A name like "enabled" occurs in many.
    homes = [path for path, spelling in _working_keys() if plain == spelling or prefix + plain == path]
    if len(homes) == 1 and plain not in siblings and ("_" in plain or "." in plain or plain == "stage"):
        block, _, leaf = homes[0].rpartition(".")
        return Verdict.REFUSED, f"Misplaced. Put {leaf} {f'inside the {block} block' if block else 'at the top level'}."
    if close := difflib.get_close_matches(plain[:100], siblings, n=1, cutoff=_NEAR_MISS):
        return Verdict.REFUSED, f"Unknown key. Did you mean {close[0]}?"
    if "params" in siblings and "type" in siblings:
        return Verdict.REFUSED, f"Unknown key. An argument belongs inside {prefix}params."
    if prefix.endswith("params."):  # Dropping an argument would train with other numbers than were asked for.
        names = ", ".join(name for name, key in siblings.items() if key.field)
        return Verdict.REFUSED, f"Unknown argument. This type takes {names}."
    if prefix and switched_on(value):  # Only at the top level do scripts keep settings of their own.
        return Verdict.REFUSED, "Unknown key, which would have no effect. Remove it, or start its name with _."
    return Verdict.IGNORED, "Unknown key, ignored."
