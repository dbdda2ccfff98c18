import diffusers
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
