"""`truezero plan`: what each stage and offload choice would hold and send."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from truezero.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from truezero.config import Settings
    from truezero.estimator.choices import Choice

_PARTS = ("weights", "gradients", "optimizer", "buffers", "activations", "peak")


def plan(
    model: Annotated[str, typer.Argument(help="A transformers model: its name on the Hub, or its folder.")],
    ranks: Annotated[int, typer.Option(min=1, help="The number of GPUs.")],
    config: Annotated[Path | None, typer.Option(help="A DeepSpeed config. Without one: bf16 and Adam.")] = None,
    memory: Annotated[str, typer.Option(help="The memory of one GPU.")] = "80GB",
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in one micro-batch on one rank.")] = 2048,
    memory_budget: Annotated[str | None, typer.Option(help="Tell what this budget, such as 90%, is spent on.")] = None,
    link: Annotated[str, typer.Option(help="What one GPU sends in a second, for the budget.")] = "350GB",
) -> None:
    """Estimate memory and traffic per rank, and recommend a config. Exits with 1 if none fits."""
    from truezero.config import load_settings, read_config
    from truezero.config.limits import path_fault
    from truezero.config.memory import USABLE_SHARE
    from truezero.estimator import long_sequences
    from truezero.estimator.choices import Spreading, choices, fastest_that_fits, traffic_by_expert_ranks
    from truezero.estimator.experts import without_experts
    from truezero.estimator.pretrained import load_on_meta, traces_of

    if fault := path_fault(model):
        raise UsageError(f"The model is {model!r:.200}, which {fault}. Give its name on the Hub, or its folder.")
    capacity, link_speed = _parse_bytes(memory, "--memory"), _parse_bytes(link, "--link")
    raw = read_config(config) if config else {"bf16": {"enabled": True}}
    settings = load_settings(raw)
    budget = _parse_budget(memory_budget or settings.truezero.memory_budget, capacity)
    accumulation = settings.batch(ranks).accumulation
    module = load_on_meta(model)
    traces = traces_of(module, settings, tokens)
    spread, traffic = None, traffic_by_expert_ranks(module, raw, ranks, tokens)
    if traffic:
        size = min(list(traffic)[1:], key=traffic.__getitem__)
        spread = Spreading(size, traces_of(without_experts(module), settings, tokens) if traces[False] else traces)
    own = settings if raw.get("zero_optimization") else load_settings(raw | {"zero_optimization": {"stage": 3}})
    saving, longest = [], []
    if sizes := long_sequences.sizes_of(module, settings):
        room = long_sequences.room(module, own, ranks, budget or int(USABLE_SHARE * capacity))
        savers, allowed = sizes.savers(own.truezero), sizes.savers(own.truezero, default=bool(budget))
        savers = sizes.needed_savers(tokens, room, savers, allowed, checkpointing=True)
        traces, saving = long_sequences.with_savers(traces, sizes, tokens, savers), savers.names
        spread = spread and spread._replace(traces=long_sequences.with_savers(spread.traces, sizes, tokens, savers))
        longest = long_sequences.longest_sequences(sizes, own, ranks, room) if room > 0 else []
    found = list(choices(module, raw, ranks, traces, tokens, spread))

    typer.echo(
        f"{type(module).__name__}, {sum(param.numel() for param in module.parameters()):,} parameters, "
        f"{str(settings.dtype).removeprefix('torch.')}, {settings.optimizer.type if settings.optimizer else 'Adam'}; "
        f"{ranks:,} ranks x {tokens:,} tokens x {accumulation} accumulated. In GB per rank:\n"
    )
    Console(width=200).print(_table(found, capacity))
    typer.echo(f"\n* is over {USABLE_SHARE:.0%} of {capacity / 1e9:.4g} GB. The rest is for the allocator and NCCL.")
    if not traces[False]:
        typer.echo("Activations are not counted: leave room for them.")
    if saving:
        typer.echo(f"Activations are counted with {', '.join(saving)}.")
    if traffic:
        sent = (f"{_gigabytes(nbytes)} with {size if size > 1 else 'none'}" for size, nbytes in traffic.items())
        typer.echo(f"Sent at stage 3, by the ranks that the experts are spread over: {', '.join(sent)}.")
    if longest:
        subject = "your config" if own is settings else "stage 3"
        typer.echo("\n".join([f"Longest sequence that fits, with {subject} and gradient checkpointing:", *longest]))
    if budget:
        typer.echo(_spending(module, found, budget, ranks, tokens, link_speed))
    best = fastest_that_fits(found, capacity)
    if best is None:
        typer.echo("Nothing fits. Use fewer tokens in a micro-batch and accumulate more of them, or set memory_budget.")
        raise typer.Exit(1)
    recomputing = ", with gradient checkpointing" if best.checkpointing else ""
    typer.echo(f"Fastest that fits: {best.name}{recomputing} (peak {_gigabytes(best.estimate.peak)} GB).\n")
    typer.echo(json.dumps(_recommended(best, settings, dict.fromkeys(saving, True) | (raw.get("truezero") or {}))))


def _recommended(best: "Choice", given: "Settings", ours: dict[str, Any]) -> dict[str, Any]:
    """The blocks to put in place of those that are `given`."""
    zero, size = dict(best.block), best.settings.expert_ranks
    if not given.zero.gather_16bit_weights_on_model_save and best.settings.zero.stage == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = False
    blocks: dict[str, Any] = {"zero_optimization": zero}
    if size > 1 or given.expert_ranks > 1:
        blocks["expert_parallel"] = {"enabled": True, "autoep_size": size} if size > 1 else {"enabled": False}
    return blocks | ({"truezero": ours} if ours else {})


def _spending(module: "nn.Module", found: "list[Choice]", budget: int, ranks: int, tokens: int, link: int) -> str:
    """For the config's own ZeRO block, or else stage 3, with checkpointing if the model has it."""
    from truezero.estimator.budget import estimated_measurements
    from truezero.plan.spending import choose, decimal_size, describe

    name = found[0].name if found[0].name == "your config" else "stage 3"
    variants = [choice for choice in found if choice.name == name]
    choice, recomputed = variants[-1], variants[0].estimate.activations - variants[-1].estimate.activations
    measured = estimated_measurements(module, choice, ranks, tokens=tokens, recomputed=recomputed, link_speed=link)
    subject = f"{name}{', with gradient checkpointing,' * choice.checkpointing}"
    if measured.peak > budget:
        return f"Budget {decimal_size(budget)}: {subject} is {decimal_size(measured.peak - budget)} over it."
    return f"Budget {decimal_size(budget)}: {subject} spends {describe(choose(measured, budget), measured.wanted)}."


def _parse_budget(text: str | None, capacity: int) -> int:
    from truezero.config.memory import USABLE_SHARE, parse_amount

    try:
        return min(parse_amount(text).in_bytes(capacity), int(USABLE_SHARE * capacity)) if text else 0
    except ValueError as error:
        raise UsageError(f"--memory-budget is {text!r}, but {error}.") from None


def _parse_bytes(text: str, option: str) -> int:
    from truezero.config.memory import parse_size

    if not (nbytes := parse_size(text)):
        raise UsageError(f"{option} is {text!r}. Give a size with its unit, such as 80GB or 24GiB.")
    return nbytes


def _gigabytes(nbytes: int) -> str:
    if nbytes < 5e5:
        return "<0.001" if nbytes else "-"
    return f"{nbytes / 1e9:,.{3 if nbytes < 1e8 else 2 if nbytes < 1e10 else 1}f}"


def _table(found: "list[Choice]", capacity: int) -> Table:
    def peak(choice: "Choice") -> str:
        return "*" * (not choice.fits(capacity)) + _gigabytes(choice.estimate.peak)

    titles = (*map(str.capitalize, _PARTS), "Checkpointed", "Host", "Disk", "Sent")
    table = Table("", *(Column(title, justify="right") for title in titles), box=None, padding=(0, 1, 0, 0))
    checkpointed = {choice.name: peak(choice) for choice in found if choice.checkpointing}
    for choice in (choice for choice in found if not choice.checkpointing):
        estimate = choice.estimate
        table.add_row(
            choice.name,
            *(_gigabytes(getattr(estimate, part)) for part in _PARTS[:-1]),
            peak(choice),
            checkpointed.get(choice.name, "-"),
            *map(_gigabytes, (estimate.host, estimate.disk, estimate.sent)),
        )
    return table
