"""`truezero export`: a checkpoint in, an ordinary model folder out."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from truezero.errors import UsageError

if TYPE_CHECKING:
    import torch

    from truezero.checkpoint.contents import Checkpoint
    from truezero.checkpoint.export import ModelView, Weights
    from truezero.checkpoint.merge.model import MergedModel

Advance = Callable[[int], None]  # moves the progress bar by some bytes


def export(
    checkpoint: Annotated[Path, typer.Argument(help="The folder given to save_checkpoint, or one tag's folder in it.")],
    out: Annotated[Path, typer.Argument(help="The folder to write. Its safetensors model is replaced.")],
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. By default weights stay as they were saved.")
    ] = None,
    tag: Annotated[str | None, typer.Option(help="The checkpoint to export. By default the latest.")] = None,
    max_shard_size: Annotated[str, typer.Option(help="Start another file beyond this size.")] = "5GB",
    exclude_frozen: Annotated[bool, typer.Option("--exclude-frozen", help="Leave frozen weights out.")] = False,
    tokenizer: Annotated[
        Path | None, typer.Option(help="A folder with the tokenizer to copy. By default the checkpoint's folder.")
    ] = None,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Also write optimizer.pt, which a plain torch optimizer loads.")
    ] = False,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge a peft LoRA run into its base, and write the whole model.")
    ] = False,
    base: Annotated[
        str | None,
        typer.Option(help="For --merge: the folder or cached Hub model with the frozen weights. By default the run's."),
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(help="For --merge: an adapter to merge. Repeatable. By default the active ones.")
    ] = None,
) -> None:
    """Write a truezero or DeepSpeed checkpoint as safetensors that from_pretrained loads, or as a peft adapter."""
    if not merge and (base is not None or adapter):
        raise UsageError("--base and --adapter say what to merge. Add --merge.")
    if merge and (exclude_frozen or optimizer):
        raise UsageError("A merged model is whole, and fits no optimizer. Leave out --exclude-frozen and --optimizer.")
    # Imported here so that `--help` need not load torch.
    from truezero.checkpoint import disk
    from truezero.checkpoint import export_extras as extras
    from truezero.checkpoint.export import ModelView, parse_dtype, parse_size
    from truezero.checkpoint.formats import open_checkpoint
    from truezero.log import warn

    cast, limit = parse_dtype(dtype) if dtype else None, parse_size(max_shard_size)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress("{task.description}", *columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("Checking", total=None)

        def start(total: int) -> Advance:
            progress.update(task, description="Writing", total=total)
            return partial(progress.advance, task)

        with open_checkpoint(checkpoint, tag) as source:
            copied = extras.read_tokenizer(tokenizer or source.folder.parent)
            if tokenizer and not copied:
                raise UsageError(f"{tokenizer} holds no tokenizer files. Give the folder of its save_pretrained.")
            state = extras.optimizer_state_dict(source) if optimizer else None
            if merge:
                merged = _merged(source, cast, base, adapter or [])
                if settings := merged.generation_config():
                    copied[extras.GENERATION_FILE] = settings
                copied = extras.with_base_tokenizer(copied, merged.base_folder)
                lines = _write_merged(merged, out, limit, start)
            elif (model := ModelView(source, cast, exclude_frozen)).has_adapters:
                lines = _write_adapters(model, out, start)
            else:
                lines = _write_plain(model, out, limit, start)
                if (excluded := source.run.excluded) and not exclude_frozen:
                    warn(f"{len(excluded)} frozen weights, such as {excluded[0]}, were excluded when this was saved.")
            for name, contents in copied.items():
                with disk.explained("write to", out):
                    disk.make_folder((out / name).parent)
                disk.write_durably(out / name, contents)
            if state is not None:
                extras.write_optimizer(state, out)
    if extra := source.run.extra_state:
        warn(f"safetensors cannot hold the extra state of modules, so this is left out: {', '.join(extra)}.")
    if also := [*copied] + [extras.OPTIMIZER_FILE] * optimizer:
        lines.insert(1, f"Also wrote {', '.join(also)}.")
    if not optimizer and (out / extras.OPTIMIZER_FILE).exists():
        warn(f"{out / extras.OPTIMIZER_FILE} was there before, and may not belong to these weights.")
    typer.echo("\n".join(lines))


def _merged(source: "Checkpoint", dtype: "torch.dtype | None", base: str | None, adapters: list[str]) -> "MergedModel":
    try:
        from truezero.checkpoint.merge.model import MergedModel
    except ImportError as error:
        raise UsageError(f'--merge needs transformers and peft ({error}). Run: pip install "truezero[hf]"') from error
    return MergedModel(source, dtype, base, adapters)


# Each of these writes one kind of export, and returns the lines to print.


def _write_merged(model: "MergedModel", out: Path, limit: int, start: Callable[[int], Advance]) -> list[str]:
    from truezero.checkpoint.export import write_model
    from truezero.checkpoint.export_extras import refuse_adapter

    model.refuse_folder(out)
    refuse_adapter(out)
    write_model(model, out, max_file_bytes=limit, config=model.config(), advance=start(model.nbytes))
    base = model.base_folder if model.reads_base else "the checkpoint"
    lines = [_wrote(model, out), f"Merged {' and '.join(map(repr, model.adapters))} into the base weights from {base}."]
    return lines + ["The adapter made tied weights differ, so tie_word_embeddings is now false."] * model.is_untied


def _write_adapters(model: "ModelView", out: Path, start: Callable[[int], Advance]) -> list[str]:
    from truezero.checkpoint import disk
    from truezero.checkpoint import export_extras as extras
    from truezero.checkpoint.export import model_files, refuse_to_lose_weights
    from truezero.log import warn

    with disk.explained("write to", out):
        refuse_to_lose_weights(out, model.keys, safetensors=True)
        if stale := model_files(out, safetensors=True):
            warn(f"{stale[0]} was there before, and does not belong to this export.")
    if not (adapters := model.checkpoint.run.adapters):
        extras.write_state_dict(model, out, start(model.nbytes))
        advice = "These have the names of peft's layers. Build that model and pass them to its load_state_dict."
        return [_wrote(model, out / extras.STATE_DICT_FILE), advice]
    if "default" not in adapters:
        extras.refuse_adapter(out)
    folders = " and ".join(map(str, extras.write_adapters(model, out)))
    advice = "PeftModel.from_pretrained loads it. For a whole model from a LoRA run, add --merge."
    return [f"Wrote the adapter from {model.checkpoint.folder} to {folders}.", advice]


def _write_plain(model: "ModelView", out: Path, limit: int, start: Callable[[int], Advance]) -> list[str]:
    from truezero.checkpoint.export import CONFIG, model_config, write_model
    from truezero.checkpoint.export_extras import refuse_adapter

    config = model_config(model, out)
    refuse_adapter(out)
    write_model(model, out, max_file_bytes=limit, config=config, advance=start(model.nbytes))
    advice = f"The checkpoint has no {CONFIG}. For from_pretrained, copy the model's into {out}."
    return [_wrote(model, out)] + [advice] * (config is None)


def _wrote(model: "Weights", out: Path) -> str:
    return f"Wrote {len(model.infos)} tensors ({model.nbytes / 1e6:,.1f} MB) from {model.checkpoint.folder} to {out}."
