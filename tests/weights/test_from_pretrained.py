"""transformers builds and loads a model under zero.Init. It runs in a new process, where `deepspeed` is truezero."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from weights.memory import MIB, cap_memory, linux_only

from support.training import config, on_ranks
from truezero.compat import alias


def load_under_a_cap(folder):
    sys.path.insert(0, str(alias.SITE))
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    def saved(name, width, layers):
        sizes = {"vocab_size": 2 * width, "hidden_size": width, "intermediate_size": 2 * width}
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=4))
        model.save_pretrained(folder / name, max_shard_size="4MB")
        return {name: param.double().sum().item() for name, param in model.named_parameters()}

    saved("warm_up", 16, 1)
    sums = saved("large", 512, 12)
    size = sum(path.stat().st_size for path in folder.glob("large/*.safetensors"))
    assert size > 120 * MIB

    def run():
        _in_force = HfDeepSpeedConfig(config(3))
        LlamaForCausalLM.from_pretrained(folder / "warm_up")
        # Rank 0 maps all the files at once, which the limit counts.
        _kept = cap_memory(size // 4 + 24 * MIB + (size if dist.get_rank() == 0 else 0))
        model = LlamaForCausalLM.from_pretrained(folder / "large")
        with torch.no_grad():
            assert {name: param.double().sum().item() for name, param in model.named_parameters()} == sums

    on_ranks(run, 4)


@linux_only
@pytest.mark.slow
def test_a_pretrained_model_larger_than_each_ranks_memory(tmp_path):
    command = [sys.executable, "-m", "weights.test_from_pretrained", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=600)


if __name__ == "__main__":
    load_under_a_cap(Path(sys.argv[1]))
