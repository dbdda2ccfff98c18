"""Translates a file of `accelerate config` into a config and a command, for `truezero check`."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from truezero.config.keys import switched_on
from truezero.config.reading import MAX_BYTES, read_config
from truezero.errors import ConfigError

CONFIG_FILE = "ds_config.json"
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
# FSDP's sharding strategies in the order of their numbers, each with its ZeRO stage.
_STAGES = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, "HYBRID_SHARD": 3, "HYBRID_SHARD_ZERO2": 2}


class Translation(NamedTuple):
    # The file that the YAML names, or the config that it amounts to.
    config: str | dict[str, Any]
    # Whether the user has to save that config, and start the job in another way.
    is_new: bool
    notes: list[str]


def is_accelerates(path: Path) -> bool:
    """accelerate also takes its settings as JSON, which the YAML reader understands."""
    suffix = path.suffix.lower()  # A pipe has none, and cannot be read twice.
    return suffix in (".yaml", ".yml") or (suffix == ".json" and "distributed_type" in read_config(path))


def translate(path: Path) -> Translation:
    given = _read(path)
    kind = "NO" if given["distributed_type"] is False else str(given["distributed_type"]).upper()  # YAML's bare NO.
    try:
        if kind == "DEEPSPEED":
            config = _of_deepspeed(given, _block(given, "deepspeed_config"))
            keep = f"truezero enable && accelerate launch --config_file {shlex.quote(str(path))} train.py"
            return Translation(config, False, [f"Keep this file, and start the job with:\n  {keep}"])
        if kind not in ("FSDP", "NO") and not kind.startswith("MULTI_"):
            raise ConfigError(f"{path} has the distributed_type {kind}. truezero replaces DeepSpeed, FSDP and DDP.")
        return _of_torch(given, _block(given, "fsdp_config") if kind == "FSDP" else None)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} has a value that accelerate would not take: {error}. Correct it.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        import yaml
    except ImportError:
        raise ConfigError("Reading accelerate's files needs PyYAML. Run: pip install pyyaml") from None
    try:
        with path.expanduser().open("rb") as file:
            given = yaml.safe_load(file.read(MAX_BYTES))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(given, dict) or "distributed_type" not in given:
        raise ConfigError(
            f"{path} has no distributed_type, so `accelerate config` did not write it. Give its JSON config."
        )
    return given


def _block(given: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(block := given.get(name) or {}, dict):
        raise TypeError(f"{name} should hold keys, each indented on a line of its own")
    return block


def _precision(given: dict[str, Any]) -> dict[str, Any]:
    name = str(given.get("mixed_precision")).lower()
    if name == "fp8":
        raise ConfigError("mixed_precision is fp8, and truezero has no 8-bit matrix products. Use bf16.")
    # With none, Trainer's arguments decide.
    return (
        {name: {"enabled": True}}
        if name in ("bf16", "fp16")
        else {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    )


def _of_deepspeed(given: dict[str, Any], block: dict[str, Any]) -> str | dict[str, Any]:
    if switched_on(block.get("deepspeed_config_file")):
        return str(block["deepspeed_config_file"])
    zero = {"stage": block.get("zero_stage", 2)}
    for kind in ("offload_optimizer", "offload_param"):
        if switched_on(device := block.get(f"{kind}_device")):
            zero[kind] = {"device": device} | (
                {"nvme_path": block.get(f"{kind}_nvme_path")} if device == "nvme" else {}
            )
    own = {key: block[key] for key in _BATCH if key in block}
    return own | _precision(given) | {"zero_optimization": zero}


def _of_torch(given: dict[str, Any], fsdp: dict[str, Any] | None) -> Translation:
    """`fsdp` is None for DDP."""
    nodes, ranks = int(given.get("num_machines", 1)), int(given.get("num_processes", 1))
    if not 0 < nodes <= ranks:
        raise ValueError(f"num_processes is {ranks} and num_machines {nodes}")
    sizes = {key.removeprefix("parallelism_config_"): size for key, size in _block(given, "parallelism_config").items()}
    if int(sizes.get("tp_size", 1)) > 1:
        raise ConfigError("tp_size is above 1, and truezero has no tensor parallelism. Set it to 1, and use stage 3.")
    strategy = "NO_SHARD" if fsdp is None else _strategy(fsdp)
    zero: dict[str, Any] = {"stage": _STAGES[strategy]}
    config = dict.fromkeys(_BATCH, "auto") | _precision(given) | {"zero_optimization": zero}
    notes = []
    narrow = str(given.get("mixed_precision")).lower()
    flag = f" --{narrow}" if narrow in ("bf16", "fp16") else ""
    if flag:
        notes.append(
            f"The model computes in {narrow}, from fp32 masters and with no autocast. Trainer needs {narrow}=True. "
            f"A loop of your own must cast its floating-point inputs to {narrow}."
        )
    if str(given.get("gpu_ids", "all")) != "all":
        notes.append("For gpu_ids, set CUDA_VISIBLE_DEVICES.")
    if (replicas := int(sizes.get("dp_replicate_size", nodes if "HYBRID" in strategy else 1))) > 1 and zero["stage"]:
        zero |= {"stage": 3, "mics_shard_size": ranks // replicas}
    if zero["stage"] == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if (sharing := int(sizes.get("cp_size", 1)) * int(sizes.get("sp_size", 1))) > 1:
        config["truezero"] = {"sequence_parallel": sharing}
    if fsdp and switched_on(fsdp.get("fsdp_offload_params")):
        zero |= {"offload_optimizer": {"device": "cpu"}} | (
            {"offload_param": {"device": "cpu"}} if zero["stage"] == 3 else {}
        )
    if fsdp and switched_on(fsdp.get("fsdp_activation_checkpointing")):
        notes.append("For fsdp_activation_checkpointing, give Trainer gradient_checkpointing=True.")
    if switched_on(_block(given, "dynamo_config").get("dynamo_backend")):
        notes.append("For dynamo_config, give Trainer torch_compile=True.")
    placement = (
        f"--nnodes {nodes} --node-rank N --master-addr HOST " * (nodes > 1) + f"--nproc-per-node {ranks // nodes}"
    )
    notes.append(
        "Remove any fsdp argument from the script. With Trainer or trl, start it with:\n"
        f"  truezero run {placement} train.py --deepspeed {CONFIG_FILE}{flag}\n"
        "With a loop of your own on accelerate, where only the script is to clip gradients:\n"
        f"  ACCELERATE_USE_DEEPSPEED=true ACCELERATE_DEEPSPEED_CONFIG_FILE={CONFIG_FILE} "
        f"ACCELERATE_GRADIENT_CLIPPING=0 \\\n    truezero run {placement} train.py"
    )
    return Translation(config, True, notes)


def _strategy(fsdp: dict[str, Any]) -> str:
    """FSDP2 has a switch, where FSDP1 has a strategy's name or number under either key."""
    choice = fsdp.get("fsdp_reshard_after_forward", fsdp.get("fsdp_sharding_strategy", True))
    names = {"TRUE": "FULL_SHARD", "FALSE": "SHARD_GRAD_OP"} | {str(at + 1): name for at, name in enumerate(_STAGES)}
    if (name := names.get(str(choice).upper(), str(choice).upper())) not in _STAGES:
        raise ValueError(f"the sharding strategy {choice!r:.60} is none of true, false, {', '.join(_STAGES)}")
    return name
