import accelerate
import diffusers
import pytest
import torch
from diffusers.training_utils import EMAModel
from transformers.integrations import HfDeepSpeedConfig

from support.ranks import run_ranks
from support.training import close, config, seeded, sgd, start, train, train_plain


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)


def denoising(model, rank, step):
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(10 * step + rank))
    return (model(images, step).sample - images).square().mean()


def test_a_unet_and_its_moving_average_at_stage_3():
    def run():
        model, plain = seeded(unet), seeded(unet)
        average, want, optimizer = EMAModel(model.parameters()), EMAModel(plain.parameters()), sgd(plain)
        for step in range(3):
            train_plain(plain, optimizer, [step], denoising)
            want.step(plain.parameters())
        told = HfDeepSpeedConfig(config(3))  # As accelerate does, after diffusers has been imported.
        engine = start(model, told.config)
        for step in range(3):
            train(engine, [step], denoising)
            average.step(model.parameters())
        close(average.shadow_params, want.shadow_params)

    run_ranks(run)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_loop_on_accelerate_as_in_its_examples(tmp_path, stage):
    def run():
        plugin = accelerate.DeepSpeedPlugin(zero_stage=stage, gradient_clipping=0)
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 2
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        model, optimizer = accelerator.prepare(model := seeded(unet), sgd(model))
        for step in range(3):
            with accelerator.accumulate(model):
                accelerator.backward(denoising(model, accelerator.process_index, step))
                optimizer.step()
                optimizer.zero_grad()
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(tmp_path)
        accelerator.wait_for_everyone()
        train_plain(plain := seeded(unet), sgd(plain), range(3), denoising)
        close(dict(diffusers.UNet2DModel.from_pretrained(tmp_path).state_dict()), dict(plain.state_dict()))

    run_ranks(run)
