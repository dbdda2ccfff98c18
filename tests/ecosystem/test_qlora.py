"""trl's SFT on a quantised base, which `from_pretrained` shards as it loads."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from ecosystem import jobs

from truezero.core.runtime import info_of

BASES = {
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "4 bits in fp32": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
    "8 bits": {"load_in_8bit": True},
}


def qlora(path, base, resume=None, **changes):
    trainer_class = trl.SFTTrainer  # Imported before the ranks are forked.

    def script(output, deepspeed):
        rows = 4 // torch.distributed.get_world_size()
        settings = {"per_device_train_batch_size": rows, "gradient_checkpointing": True, "save_steps": 2} | changes
        args = jobs.arguments(output, deepspeed, trl.SFTConfig, save_strategy="steps", **settings)
        quantization = transformers.BitsAndBytesConfig(**BASES[base])
        model = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=quantization)
        packed = [param for param in model.parameters() if type(param).__name__ in ("Params4bit", "Int8Params")]
        assert len(packed) == 14
        if deepspeed and deepspeed["zero_optimization"]["stage"] == 3:
            assert all(info_of(param).flat.buffer is None for param in packed)
        transformers.set_seed(0)
        lora = peft.LoraConfig(r=4, target_modules="all-linear")
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora)
        data = datasets.Dataset.from_dict({"prompt": jobs.sentences(0), "completion": jobs.sentences(1)})
        trainer = trainer_class(model, args, train_dataset=data, processing_class=jobs.tokenizer())
        for param in model.parameters():  # trl puts the adapters into bf16, where DDP has no fp32 masters.
            if param.requires_grad:
                param.data = param.data.float()
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return jobs.outcome(trainer, output, ("loss", "grad_norm"))

    return script


def pretrained(folder):
    return jobs.pretrained(folder, hidden_size=64, intermediate_size=320)


def test_it_equals_ddp_and_resumes_on_another_rank_count(tmp_path):
    path = pretrained(tmp_path)
    want = jobs.assert_same_as_ddp(qlora(path, "4 bits"), tmp_path, jobs.config(3))
    resumed = qlora(path, "4 bits", resume=tmp_path / "zero0/checkpoint-2")
    jobs.assert_same(jobs.launch(resumed, tmp_path / "resumed", jobs.config(3), ranks=4)[0], want[0])


@pytest.mark.slow
@pytest.mark.parametrize("base", ["4 bits in fp32", "8 bits"])
def test_other_bases(tmp_path, base):
    jobs.assert_same_as_ddp(qlora(pretrained(tmp_path), base), tmp_path, jobs.config(2), jobs.config(3))
