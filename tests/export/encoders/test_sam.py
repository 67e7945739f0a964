"""Our form of SAM's encoder against transformers'."""

import pytest
import torch
import transformers

from visionbridge.export.encoders.sam import Sam

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "mlp_dim": 64, "output_channels": 8}
SIZES |= {"image_size": 64, "patch_size": 8, "window_size": 3, "global_attn_indexes": [1]}


def with_random_weights(vision):
    torch.manual_seed(0)
    for parameter in vision.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return vision.eval()


@pytest.mark.parametrize(
    "settings", [{}, {"window_size": 4}, {"use_rel_pos": False}, {"use_abs_pos": False, "qkv_bias": False}]
)
@torch.no_grad()
def test_it_gives_the_models_output(settings):
    from transformers.models.got_ocr2.modeling_got_ocr2 import GotOcr2VisionEncoder

    vision = with_random_weights(GotOcr2VisionEncoder(transformers.GotOcr2VisionConfig(**SIZES | settings)))
    pixels = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(Sam(vision, [64])(pixels), vision(pixels).last_hidden_state, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_one_encoder_takes_two_sizes():
    module = pytest.importorskip("transformers.models.deepseek_ocr2.modeling_deepseek_ocr2")
    config = module.DeepseekOcr2SamVisionConfig(**SIZES, downsample_channels=[8, 8])
    vision = with_random_weights(module.DeepseekOcr2SamVisionEncoder(config))
    ours = Sam(vision, [64, 48])
    for edge in 64, 48:
        pixels = torch.randn(2, 3, edge, edge)
        torch.testing.assert_close(vision.proj(ours(pixels)), vision(pixels).last_hidden_state, atol=1e-5, rtol=1e-4)
