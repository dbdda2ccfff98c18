"""Under all transforms at once, each causal family of transformers equals one process, or refuses a setting by name."""

import re
from unittest import mock

import pytest

import truezero
from support.causal_families import CAUSAL_FAMILIES, tiny_family
from support.language import equals_one_process, settings
from support.padded import COMPACT, padded
from support.pool import pooled
from support.training import parity
from truezero.errors import ConfigError
from truezero.plan.experts import find_experts

QUICK = ("gpt_oss", "qwen3_next")
# For the families that people train most: the class that must get the whole sequence. Nothing else may be turned off.
FULLY_TRANSFORMED = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text", "gemma4_text")),
    **dict.fromkeys(("phi3", "olmo2", "cohere", "gpt2", "gpt_neox")),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss", "deepseek_v3", "glm4_moe")),
    "qwen3_next": "Qwen3NextGatedDeltaNet",
    "lfm2": "Lfm2ShortConv",
    "bamba": "BambaMixer",
    "falcon_h1": "FalconH1Mixer",
    "jamba": "JambaMambaDecoderLayer",
    # Its layers without rotary positions count the tokens themselves, which has an effect only from 8,192 on.
    "llama4_text": "Llama4TextAttention",
}
# Families that sequence_parallel must refuse, and the block that it names.
NOT_SPLIT = {"mamba": "MambaBlock", "bloom": "BloomBlock", "rwkv": "RwkvBlock"}


each_family = pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CAUSAL_FAMILIES]
)


@each_family
@pooled
def test_equals_one_process(name):
    build = tiny_family(name)
    config = settings(chunked_loss=9, tiled_mlp=9, sequence_parallel=2)
    if any(find_experts(build())):
        config["expert_parallel"] = {"enabled": True, "autoep_size": 2}
    told = []
    with mock.patch.object(truezero.log, "warn", told.append), mock.patch.object(truezero.log, "warn_once") as once:
        while config["truezero"] or "expert_parallel" in config:
            try:
                equals_one_process(build, config, "left padded", length=23, steps=1)
                break
            except ConfigError as refusal:
                setting = re.match("sequence_parallel|chunked_loss|tiled_mlp|expert_parallel", str(refusal))[0]
                del (config if setting in config else config["truezero"])[setting]
                told.append(str(refusal))
    told += [call.args[0] for call in once.call_args_list]
    assert not [line for line in told if re.search("cannot be checked|would change the|gathers whole layers", line)]
    if name in FULLY_TRANSFORMED:
        assert [line.split()[0] for line in told] == [FULLY_TRANSFORMED[name]] * bool(FULLY_TRANSFORMED[name])
    if name in NOT_SPLIT:
        assert any(
            re.match(f"sequence_parallel cannot split .*: {NOT_SPLIT[name]} mixes tokens", line) for line in told
        )


@each_family
@pooled(ranks=1)
def test_compact_tokens_equal_the_padded_batch(name):
    def loss_of(model, rank, step):
        return model(**padded(["..aBC.", "defG..", "..aH..", "defIJK"])).loss

    with mock.patch.object(truezero.log, "warn") as warn, mock.patch.object(truezero.log, "warn_once", warn):
        try:
            parity(tiny_family(name), settings(stage=0, **COMPACT), loss_of, steps=1)
        except ConfigError as refusal:
            assert str(refusal).startswith("remove_padding cannot be used")
            warn(str(refusal))
    told = [call.args[0] for call in warn.call_args_list]
    assert not told or name not in FULLY_TRANSFORMED
