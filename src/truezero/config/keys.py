"""How a config key is declared. Validation, `truezero check` and the manual's tables all read these declarations."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, ClassVar, get_args

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from truezero.config.limits import path_fault


class Verdict(StrEnum):
    WORKS = "works"
    NO_EFFECT = "no effect"
    IGNORED = "ignored"  # With a warning: the author probably expects an effect.
    REFUSED = "refused"


def switched_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return switched_on(value["enabled"]) if "enabled" in value else any(map(switched_on, value.values()))
    if isinstance(value, str):
        return value.lower() not in ("", "0", "auto", "false", "no", "none", "off")
    return bool(value)


@dataclass(frozen=True)
class Key:
    """One key under all its spellings, the current one first."""

    names: tuple[str, ...]
    verdict: Verdict
    note: str
    field: str | None = None
    block: "type[Block] | None" = None
    asks_for_feature: Callable[[Any], bool] = switched_on


def works(default: Any, note: str, *names: str) -> Any:
    """Declare a supported key as a field of a `Block`. `names` are its spellings, if not just the field's name."""
    aliases = AliasChoices(*names) if names else None
    if callable(default):
        return Field(default_factory=default, description=note, validation_alias=aliases)
    return Field(default, description=note, validation_alias=aliases)


def no_effect(names: str, note: str) -> Key:
    return Key(tuple(names.split()), Verdict.NO_EFFECT, note)


def ignored(names: str, note: str) -> Key:
    """Declare a key for a feature that truezero lacks, and that changes no numbers. Switched on, it gives a warning."""
    return Key(tuple(names.split()), Verdict.IGNORED, note)


def refused(names: str, note: str, when: Callable[[Any], bool] = switched_on) -> Key:
    """Declare a key for a feature that truezero lacks. The key is an error only if `when(value)` is true."""
    return Key(tuple(names.split()), Verdict.REFUSED, note, asks_for_feature=when)


class Block(BaseModel):
    """A block of the config. Its fields are the keys that work, and `other_keys` are the rest that DeepSpeed knows."""

    model_config = ConfigDict(extra="forbid", populate_by_name=True, defer_build=True, protected_namespaces=())

    other_keys: ClassVar[tuple[Key, ...]] = ()
    # Keys that the block requires. They may still be "auto" when the config is read, so they are not required fields.
    needed_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def declared_keys(cls, given: Mapping[str, Any]) -> list[Key]:
        """The keys of this block. Subclasses look at the `given` block where one key decides what another means."""
        keys = []
        for name, field in cls.model_fields.items():
            aliases = field.validation_alias
            names = tuple(map(str, aliases.choices)) if isinstance(aliases, AliasChoices) else (name,)
            types = (field.annotation, *get_args(field.annotation))
            block = next((kind for kind in types if isinstance(kind, type(Block))), None)
            keys.append(Key(names, Verdict.WORKS, field.description or "", name, block))  # type: ignore[arg-type]
        return [*keys, *cls.other_keys]


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("should be a number") from None
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_path(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and (fault := path_fault(text)):
        raise ValueError(f"the path {fault}")
    return text


AS_NUMBER = BeforeValidator(_as_number)
LOWERCASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Whole = Annotated[int, AS_NUMBER]
Count = Annotated[int, Field(ge=0), AS_NUMBER]
Positive = Annotated[int, Field(gt=0), AS_NUMBER]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), AS_NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), AS_NUMBER]
PathText = Annotated[str, BeforeValidator(_as_path)]
