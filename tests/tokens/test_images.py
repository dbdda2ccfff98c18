"""Vision-language models under compact tokens. Equal placeholders are shared only if the images are equal."""

import pytest
import torch
import transformers

from support.language import SIZES
from support.padded import compact_parity
from support.pool import pooled

IMAGE = 60
TEXT = SIZES | {"vocab_size": 64}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 4, "temporal_patch_size": 1, "deepstack_visual_indexes": [0]}
THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
CONFIGS = {
    "llava": {"text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE, "vision_feature_layer": -1},
    # An image's tokens attend to each other in both directions.
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE, "mm_tokens_per_image": 4},
    # Positions have three axes, and the first block's output gets further features of the image.
    "qwen3_vl": {"text_config": TEXT | THREE_AXES, "vision_config": QWEN_VISION, "image_token_id": IMAGE},
}


@pytest.mark.parametrize(
    "family", ["gemma3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llava", "qwen3_vl"))]
)
@pooled(ranks=1)
def test_only_rows_with_the_same_image_share_it(family):
    def build():
        config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
        model = transformers.AutoModelForImageTextToText.from_config(config).train()
        for param in model.parameters():
            if not param.any():  # Gemma 3 begins with a projection that makes all images alike.
                torch.nn.init.normal_(param, std=0.1)
        return model

    def loss(model, inputs):
        ids = inputs["input_ids"].clamp_(max=IMAGE - 1)
        ids[:, 1:5] = IMAGE
        images = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))[[0, 0, 1]]
        is_image = (ids == IMAGE).long()
        if family == "qwen3_vl":
            inputs |= {"mm_token_type_ids": is_image, "image_grid_thw": torch.tensor([[1, 4, 4]] * 3)}
            images = images.reshape(-1, 48)
        elif family == "gemma3":
            inputs["token_type_ids"] = is_image
        return model(**inputs, pixel_values=images).loss

    # The first two rows share six tokens, and the third only the one before its image.
    assert compact_parity(build, ["abCD", "abE.", "abC."], loss) == {12 + 3 + 8}
