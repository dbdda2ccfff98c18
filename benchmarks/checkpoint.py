"""Time saving and loading SmolLM2-135M's shape with Adam state, sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 benchmarks/checkpoint.py truezero

The other choices are `truezero-background`, `deepspeed`, `dcp` (FSDP2 with torch.distributed.checkpoint) and `raw`
(the same number of bytes written and read with no format at all). Every save counts a flush to the disk. A cold load
starts with the files out of the page cache. Prints one line of JSON, with the median over rounds. Linux only.
"""

import argparse
import importlib
import json
import os
import re
import shutil
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist


def build_model(scale):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=round(49152 * scale),
        num_hidden_layers=round(30 * scale),
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def loss_of(model):
    tokens = torch.arange(4)[None]
    return model(input_ids=tokens, labels=tokens).loss


def with_engine(library, scale, **settings):
    model = build_model(scale)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}, **settings}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = importlib.import_module(library).initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(loss_of(engine))
    engine.step()
    return engine.save_checkpoint, engine.load_checkpoint


def with_dcp(scale):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    model = build_model(scale)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def load(folder):
        loaded = state()
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    return lambda folder: dcp.save(state(), checkpoint_id=folder), load


def with_plain_files(scale):
    with torch.device("meta"):
        parameters = sum(p.numel() for p in build_model(scale).parameters())
    data = torch.rand(3 * parameters // dist.get_world_size()).numpy()

    def save(folder):
        os.makedirs(folder, exist_ok=True)
        Path(folder, str(dist.get_rank())).write_bytes(data.data)

    def load(folder):
        with Path(folder, str(dist.get_rank())).open("rb") as file:
            file.readinto(data.data)

    return save, load


CHOICES = {
    "truezero": lambda scale: with_engine("truezero", scale),
    "truezero-background": lambda scale: with_engine("truezero", scale, checkpoint={"async_save": True}),
    "deepspeed": lambda scale: with_engine("deepspeed", scale),
    "dcp": with_dcp,
    "raw": with_plain_files,
}


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def on_my_files(folder, action):
    dist.barrier()
    large_first = sorted(files_in(folder), key=lambda path: -path.stat().st_size)
    for path in large_first[dist.get_rank() :: dist.get_world_size()]:
        with path.open("rb") as file:
            action(file.fileno())


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measured(work):
    """Seconds until all ranks are done, and the most that any rank's resident memory rose."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    figures = torch.tensor([time.perf_counter() - start, megabytes("VmHWM") - before])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def one_round(save, load, folder, background):
    def save_and_flush():
        save(str(folder))
        if not background:
            on_my_files(folder, os.fsync)

    figures = {}
    figures["save_s"], figures["save_extra_mb"] = measured(save_and_flush)
    if background:
        load(str(folder))  # waits for the save
    else:
        on_my_files(folder, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))
        figures["cold_load_s"], figures["load_extra_mb"] = measured(lambda: load(str(folder)))
        figures["warm_load_s"], _ = measured(lambda: load(str(folder)))
    figures["size_mb"] = sum(path.stat().st_size for path in files_in(folder)) / 1e6
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        os.sync()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("choice", choices=CHOICES)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the layers and the vocabulary")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("output"), help="on the disk to measure")
    args = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    dist.init_process_group("gloo")
    name = [f"checkpoint-benchmark-{os.getpid()}"]
    dist.broadcast_object_list(name)
    save, load = CHOICES[args.choice](args.scale)
    background = args.choice.endswith("background")
    rounds = [one_round(save, load, args.folder / name[0], background) for _ in range(args.rounds)]
    if dist.get_rank() == 0:
        # Memory is the most of any round: an allocator that keeps what it once took would hide it in a median.
        summary = {
            key: round((max if key.endswith("_mb") else statistics.median)([row[key] for row in rounds]), 2)
            for key in rounds[0]
        }
        saves = [round(row["save_s"], 2) for row in rounds]
        print(json.dumps({"choice": args.choice, "scale": args.scale, **summary, "each_save_s": saves}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
