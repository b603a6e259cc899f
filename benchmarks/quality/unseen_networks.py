"""Families of networks that no development workload has."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.quality.data import HASHES
from benchmarks.quality.networks import Residual, mlp

LETTERS, PHONEMES, BYTES = 27, 41, 256


class Bart(nn.Module):
    """3.7 million weights."""

    def __init__(self):
        from transformers import BartConfig, BartForConditionalGeneration

        super().__init__()
        sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 1024}
        sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
        tokens = {"vocab_size": LETTERS + PHONEMES, "max_position_embeddings": 16}
        config = BartConfig(d_model=256, pad_token_id=0, **tokens, **sizes)
        self.bart = BartForConditionalGeneration(config)

    def forward(self, letters, before):
        return self.bart(letters + PHONEMES, decoder_input_ids=before, use_cache=False).logits


class AttendingGru(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.letters, self.phonemes = nn.Embedding(LETTERS, width), nn.Embedding(PHONEMES, width)
        self.read = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.write = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(2 * width, PHONEMES)

    def forward(self, letters, before):
        word, state = self.read(self.letters(letters))[0], self.write(self.phonemes(before))[0]
        return self.head(torch.cat([state, F.scaled_dot_product_attention(state, word, word)], 2))


class Gru(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed = nn.Embedding(BYTES, width // 4)
        self.gru = nn.GRU(width // 4, width, depth, batch_first=True)
        self.head = nn.Linear(width, BYTES)

    def forward(self, x):
        return self.head(self.gru(self.embed(x))[0])


class Transposed(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


def _widened(width, factor):
    return nn.Linear(width, factor * width), nn.GELU(), nn.Linear(factor * width, width)


class Mixer(nn.Module):
    """An MLP-Mixer from a glyph to a glyph: 2.1 million weights at a width of 256."""

    def __init__(self, width, depth):
        super().__init__()
        self.embed, self.blocks = nn.Linear(16, width), nn.Sequential()
        for _ in range(depth):
            self.blocks.append(Residual(nn.LayerNorm(width), Transposed(*_widened(16, 4))))
            self.blocks.append(Residual(nn.LayerNorm(width), *_widened(width, 4)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 16)

    def forward(self, x):
        x = self.head(self.norm(self.blocks(self.embed(F.pixel_unshuffle(x, 4).flatten(2).mT))))
        return F.pixel_shuffle(x.mT.unflatten(2, (4, 4)), 4)


class UNet(nn.Module):
    """1.9 million weights."""

    def __init__(self, width=64):
        super().__init__()

        def layer(inputs, outputs, stride=1):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            return nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), convolution)

        def stage(inputs, outputs, stride=1):
            return nn.Sequential(layer(inputs, outputs, stride), Residual(layer(outputs, outputs)))

        self.embed = nn.Conv2d(2, width, 4, 2, padding=1)
        self.down = nn.ModuleList([stage(width, 2 * width, 2), stage(2 * width, 4 * width, 2)])
        self.up = nn.ModuleList([stage(6 * width, 2 * width), stage(3 * width, width)])
        self.head = layer(width, 4)

    def forward(self, x, time):
        skips = [x := self.embed(torch.cat([x, time.expand_as(x)], 1))]
        for stage in self.down:
            skips.append(x := stage(x))
        for stage, skip in zip(self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return F.pixel_shuffle(self.head(x), 2)


class WaveNet(nn.Module):
    def __init__(self, width=32, depth=4):
        super().__init__()
        self.embed, self.layers = nn.Embedding(128, width), nn.Sequential()
        for dilation in (2**layer for layer in range(depth)):
            gated = nn.Conv1d(width, 2 * width, 2, dilation=dilation), nn.GLU(1)
            self.layers.append(Residual(nn.ZeroPad1d((dilation, 0)), *gated))
        self.head = nn.Linear(width, 128)

    def forward(self, x):
        return self.head(self.layers(self.embed(x).mT).mT)


class TextCnn(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed = nn.Embedding(HASHES, width, padding_idx=0)
        self.convolve = nn.Sequential(nn.Conv1d(width, 2 * width, 1), nn.ReLU())
        self.drop, self.head = nn.Dropout(0.3), nn.Linear(2 * width, 10)

    def forward(self, x):
        return self.head(self.drop(self.convolve(self.embed(x).mT).amax(2)))


class Towers(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.EmbeddingBag(HASHES, width, padding_idx=0), mlp(width, 96, width))
            for _ in range(2)
        )

    def forward(self, *sides):
        a, b = (F.normalize(tower(x)) for tower, x in zip(self.towers, sides, strict=True))
        return 10 * a @ b.T


class Flow(nn.Module):
    """Real NVP."""

    def __init__(self, depth=4):
        super().__init__()
        self.couplings = nn.ModuleList(mlp(32, 64, 64, 64, activation=nn.ELU) for _ in range(depth))

    def forward(self, x):
        """The negative log-likelihood for each dimension."""
        a, b, volume = x[:, ::2], x[:, 1::2], 0
        for coupling in self.couplings:
            scale, shift = coupling(a).chunk(2, 1)
            a, b, volume = b * scale.tanh().exp() + shift, a, volume + scale.tanh().sum()
        energy = (a.square().sum() + b.square().sum()) / 2
        return (energy - volume) / x.numel() + math.log(2 * math.pi) / 2
