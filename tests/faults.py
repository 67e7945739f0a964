"""The subtlest faults that the FP32 gate must catch, each planted in a SigLIP encoder."""

from torch import nn


def weights_rounded_to_fp16(encoder):
    encoder.half().float()


def another_epsilon(encoder):
    for module in encoder.modules():
        if isinstance(module, nn.LayerNorm):
            assert module.eps == 1e-6
            module.eps = 1e-5


def the_other_gelu(encoder):
    assert encoder.config.hidden_act == "gelu_pytorch_tanh"
    for layer in encoder.encoder.layers:
        layer.mlp.activation_fn = nn.GELU()


FAULTS = {fault.__name__: fault for fault in (weights_rounded_to_fp16, another_epsilon, the_other_gelu)}
