"""A checkpoint of trl's, which lacks the frozen weights, becomes a whole model."""

import peft
import pytest
import torch
from ecosystem import jobs
from ecosystem.test_qlora import pretrained, qlora
from transformers import AutoModelForCausalLM

from truezero.cli.export import export


@pytest.mark.slow
def test_a_qlora_run_is_merged_into_its_unquantised_base(tmp_path):
    base, checkpoint = pretrained(tmp_path), tmp_path / "run/checkpoint-2"
    jobs.launch(qlora(base, "4 bits"), tmp_path / "run", jobs.config(3), ranks=2)

    def compare(output, deepspeed):
        export(checkpoint, tmp_path / "merged", merge=True)
        want = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), checkpoint).merge_and_unload()
        got = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=1e-8)

    jobs.launch(compare, tmp_path / "compared", None, ranks=1)
