"""`truezero export`: a checkpoint in, an ordinary model folder out."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn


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
) -> None:
    """Write a truezero or DeepSpeed checkpoint as safetensors that from_pretrained loads."""
    # Imported here so that `--help` need not load torch.
    from truezero.checkpoint import disk
    from truezero.checkpoint import export_extras as extras
    from truezero.checkpoint.export import CONFIG, ModelView, model_config, parse_dtype, parse_size, write_model
    from truezero.checkpoint.formats import open_checkpoint
    from truezero.errors import UsageError
    from truezero.log import warn

    cast, limit = parse_dtype(dtype) if dtype else None, parse_size(max_shard_size)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress("{task.description}", *columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("Checking", total=None)
        with open_checkpoint(checkpoint, tag) as source:
            model = ModelView(source, cast, exclude_frozen)
            progress.update(task, description="Writing", total=model.nbytes)
            config = model_config(model, out)
            extras.refuse_other_adapter(model, out)
            copied = extras.read_tokenizer(tokenizer or source.folder.parent)
            if tokenizer and not copied:
                raise UsageError(f"{tokenizer} holds no tokenizer files. Give the folder of its save_pretrained.")
            state = extras.optimizer_state_dict(source) if optimizer else None
            write_model(model, out, max_file_bytes=limit, config=config, advance=partial(progress.advance, task))
            adapters = extras.write_adapters(model, out)
            for name, contents in copied.items():
                disk.write_durably(out / name, contents)
            if state is not None:
                extras.write_optimizer(state, out)
    run = source.run
    if run.excluded and not exclude_frozen and not adapters:
        warn(f"{len(run.excluded)} frozen weights, such as {run.excluded[0]}, were excluded when this was saved.")
    if run.extra_state:
        warn(f"safetensors cannot hold the extra state of modules, so this is left out: {', '.join(run.extra_state)}.")
    typer.echo(f"Wrote {len(model.keys)} tensors ({model.nbytes / 1e6:,.1f} MB) from {source.folder} to {out}.")
    if also := [*copied] + [extras.OPTIMIZER_FILE] * optimizer:
        typer.echo(f"Also wrote {', '.join(also)}.")
    if not optimizer and (out / extras.OPTIMIZER_FILE).exists():
        warn(f"{out / extras.OPTIMIZER_FILE} was there before, and may not belong to these weights.")
    if adapters:
        typer.echo(f"PeftModel.from_pretrained loads the adapter from {' and '.join(map(str, adapters))}.")
    elif any(name.startswith("base_model.model.") for name in model.keys):
        typer.echo("These are a peft model's names. Build that model and pass the tensors to its load_state_dict.")
    elif config is None:
        typer.echo(f"The checkpoint has no {CONFIG}. For from_pretrained, copy the model's into {out}.")
