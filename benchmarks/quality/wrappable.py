"""Optimizers that `adlr.Adaptive` is put around, each with its package's default settings.

A builder takes (weights, rate, weight decay). Beside it stands the rate where its grid begins.
"""

import pkgutil

from benchmarks.quality.rivals import L2_PER_DECAY


def builder(path, decay_scale=1.0, **settings):
    def build(weights, rate, decay):
        kind = pkgutil.resolve_name(path)
        return kind(weights, lr=rate, weight_decay=decay * decay_scale, **settings)

    return build


OPTIMIZERS = {
    "lion": (builder("lion_pytorch.Lion", decay_scale=5.0), 1e-3),  # its authors advise 3 to 10
    "soap": (builder("pytorch_optimizer.SOAP"), 8e-3),
    "ademamix": (builder("pytorch_optimizer.AdEMAMix", weight_decouple=True), 4e-3),
    "adamw-8-bit": (builder("bitsandbytes.optim.AdamW8bit"), 4e-3),
    "rmsprop": (builder("torch.optim.RMSprop", L2_PER_DECAY), 4e-3),
    "adagrad": (builder("torch.optim.Adagrad", L2_PER_DECAY), 0.032),
    "adafactor": (builder("torch.optim.Adafactor"), 0.032),
    "nadam": (builder("torch.optim.NAdam", decoupled_weight_decay=True), 4e-3),
}
