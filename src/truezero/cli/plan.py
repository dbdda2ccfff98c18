"""`truezero plan`: what each stage and offload choice would hold and send."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from truezero.errors import UsageError

if TYPE_CHECKING:
    from truezero.config import Settings
    from truezero.features.memory.choices import Choice
    from truezero.features.memory.preview import BudgetPreview
    from truezero.features.memory.quantization import Quantization

_PARTS = ("weights", "gradients", "optimizer", "buffers", "activations", "peak")


def plan(
    model: Annotated[str, typer.Argument(help="A transformers model or a peft adapter: its Hub name or folder.")],
    ranks: Annotated[int, typer.Option(min=1, help="The number of GPUs.")],
    config: Annotated[Path | None, typer.Option(help="A DeepSpeed config. Without one: bf16 and Adam.")] = None,
    memory: Annotated[str, typer.Option(help="The memory of one GPU.")] = "80GB",
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in one micro-batch on one rank.")] = 2048,
    memory_budget: Annotated[str | None, typer.Option(help="Tell what this budget, such as 90%, is spent on.")] = None,
    link: Annotated[str, typer.Option(help="What one GPU sends in a second, for the budget.")] = "350GB",
    lora_r: Annotated[int | None, typer.Option(min=1, help="Train LoRA of this rank, not the whole model.")] = None,
    lora_target_modules: Annotated[str | None, typer.Option(help="Such as q_proj,v_proj. Default: all-linear.")] = None,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="QLoRA, with bitsandbytes.")] = False,
    load_in_8bit: Annotated[bool, typer.Option("--load-in-8bit", help="The same in 8 bits.")] = False,
    double_quant: Annotated[bool, typer.Option("--double-quant", help="Quantise the scales of 4 bits too.")] = False,
    reference: Annotated[bool, typer.Option("--reference", help="Add a frozen copy, as in DPO and GRPO.")] = False,
) -> None:
    """Estimate memory and traffic per rank, and recommend a config. Exits with 1 if none fits."""
    from truezero.config import load_settings, read_config
    from truezero.config.limits import path_fault
    from truezero.config.memory import USABLE_SHARE
    from truezero.features.memory.choices import ExpertVariant, choices, fastest_that_fits, traffic_by_expert_ranks
    from truezero.features.memory.experts import without_experts
    from truezero.features.memory.job import load_job
    from truezero.features.memory.preview import Preview
    from truezero.features.memory.tracing import traces_of

    if fault := path_fault(model):
        raise UsageError(f"The model is {model!r:.200}, which {fault}. Give its name on the Hub, or its folder.")
    capacity, link_speed = _parse_bytes(memory, "--memory"), _parse_bytes(link, "--link")
    raw = read_config(config) if config else {"bf16": {"enabled": True}}
    settings = load_settings(raw)
    budget = _parse_budget(memory_budget or settings.truezero.memory_budget, capacity)
    accumulation = settings.batch(ranks).accumulation
    quantization = _parse_quantization(load_in_4bit, load_in_8bit, double_quant)
    job = load_job(
        model, quantization=quantization, lora_rank=lora_r, lora_targets=lora_target_modules, has_reference=reference
    )
    module, traces = job.model, traces_of(job.traced, settings, tokens)
    variant, traffic = None, traffic_by_expert_ranks(module, raw, ranks, tokens)
    if traffic:
        size = min(list(traffic)[1:], key=traffic.__getitem__)
        spread = traces_of(without_experts(job.traced), settings, tokens) if traces[False] else traces
        variant = ExpertVariant(size, spread)
    own = settings if raw.get("zero_optimization") else load_settings(raw | {"zero_optimization": {"stage": 3}})
    subject = "your config" if own is settings else "stage 3"
    preview = Preview(module, own, ranks, tokens, job.reference)
    own_traces = variant.traces if variant and own.expert_ranks > 1 else traces
    planned = preview.under_budget(budget, own_traces, link_speed) if budget else None
    policy = planned.plan.policy if planned else preview.policy
    traces, saving = preview.with_policy(traces, policy), policy.names
    variant = variant and variant._replace(traces=preview.with_policy(variant.traces, policy))
    longest = preview.longest_sequences(budget or int(USABLE_SHARE * capacity))
    found = list(choices(module, raw, ranks, traces, tokens, variant, job.reference))

    typer.echo(
        f"{type(module).__name__}, {job.numel:,} parameters, "
        f"{str(settings.dtype).removeprefix('torch.')}, {settings.optimizer.type if settings.optimizer else 'Adam'}; "
        f"{ranks:,} ranks x {tokens:,} tokens x {accumulation} accumulated."
        + "".join(f"\n{note}" for note in job.notes)
        + ("\n" if job.notes else " ")
        + "In GB per rank:\n"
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
        typer.echo("\n".join([f"Longest sequence that fits, with {subject} and gradient checkpointing:", *longest]))
    if planned:
        typer.echo(_spending(planned, budget, subject + ", with gradient checkpointing," * (True in traces)))
    best = fastest_that_fits(found, capacity)
    if best is None:
        other = "use more ranks" if budget else "set memory_budget"
        typer.echo(f"Nothing fits. Use fewer tokens in a micro-batch and accumulate more of them, or {other}.")
        raise typer.Exit(1)
    recomputing = ", with gradient checkpointing" if best.checkpointing else ""
    typer.echo(f"Fastest that fits: {best.name}{recomputing} (peak {_gigabytes(best.estimate.peak)} GB).\n")
    ours: dict[str, Any] = dict.fromkeys(saving, True) | (raw.get("truezero") or {})
    ours |= {"memory_budget": memory_budget} if memory_budget else {}
    typer.echo(json.dumps(_recommended(best, settings, ours)))


def _recommended(best: "Choice", given: "Settings", ours: dict[str, Any]) -> dict[str, Any]:
    """The config blocks to recommend, which replace the user's."""
    zero, size = dict(best.block), best.settings.expert_ranks
    if not given.zero.gather_16bit_weights_on_model_save and best.settings.zero.stage == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = False
    blocks: dict[str, Any] = {"zero_optimization": zero}
    if size > 1 or given.expert_ranks > 1:
        blocks["expert_parallel"] = {"enabled": True, "autoep_size": size} if size > 1 else {"enabled": False}
    return blocks | ({"truezero": ours} if ours else {})


def _spending(planned: "BudgetPreview", budget: int, subject: str) -> str:
    from truezero.config.memory import decimal_size
    from truezero.features.memory.ladder import describe

    if (excess := planned.plan.peak - budget) > 0:
        return f"Budget {decimal_size(budget)}: {subject} is {decimal_size(excess)} over it."
    return f"Budget {decimal_size(budget)}: {subject} spends {describe(planned.plan.spending, planned.wanted)}."


def _parse_quantization(in_4_bits: bool, in_8_bits: bool, is_double: bool) -> "Quantization | None":
    from truezero.features.memory.quantization import Quantization

    if in_4_bits and in_8_bits:
        raise UsageError("--load-in-4bit and --load-in-8bit exclude each other. Give one of them.")
    if is_double and not in_4_bits:
        raise UsageError("--double-quant applies only with --load-in-4bit. Add that, or leave it out.")
    return Quantization(4, is_double) if in_4_bits else Quantization(8) if in_8_bits else None


def _parse_budget(text: str | None, capacity: int) -> int:
    from truezero.config.memory import parse_amount
    from truezero.features.memory.meter import Capacity

    try:
        return Capacity(total=capacity, free=capacity, reserved=0).limit(parse_amount(text)) if text else 0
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
