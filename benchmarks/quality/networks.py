"""Networks that train from scratch."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def plain_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
        mlp(512, 64, 10),
    )


def pooled_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(12, 24, 3), nn.ReLU(), mlp(384, 96, 10)),
    ).to(memory_format=torch.channels_last)


def conv_norm(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def norm_cnn():
    stages = conv_norm(1, 16, 2), conv_norm(16, 32, 2), conv_norm(32, 64, 2)
    return nn.Sequential(*stages, mlp(256, 10))


def residual_cnn(channels=3):
    return nn.Sequential(
        *(conv_norm(channels, 16, 2), Residual(conv_norm(16, 16), conv_norm(16, 16))),
        *(conv_norm(16, 32, 2), Residual(conv_norm(32, 32), conv_norm(32, 32))),
        *(nn.AdaptiveAvgPool2d(1), mlp(32, 10)),
    )


def resnet9(outputs=10):
    """1.6 million weights."""

    def halve(inputs, outputs):
        return nn.Sequential(conv_norm(inputs, outputs), nn.MaxPool2d(2))

    return nn.Sequential(
        *(conv_norm(3, 32), halve(32, 64), Residual(conv_norm(64, 64), conv_norm(64, 64))),
        *(halve(64, 128), halve(128, 256), Residual(conv_norm(256, 256), conv_norm(256, 256))),
        *(nn.AdaptiveMaxPool2d(1), mlp(256, outputs)),
    ).to(memory_format=torch.channels_last)


def wide_resnet():
    """2.6 million weights, with each norm before its convolution."""

    def layer(inputs, outputs, stride=1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), convolution)

    def block(width):
        return Residual(layer(width, width), layer(width, width))

    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), layer(64, 128, 2), block(128)),
        *(layer(128, 256, 2), block(256), layer(256, 320, 2)),
        *(nn.BatchNorm2d(320), nn.ReLU(), nn.AdaptiveAvgPool2d(1), mlp(320, 10)),
    ).to(memory_format=torch.channels_last)


def llama(width, depth, tokens):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    config = LlamaConfig(vocab_size=tokens, num_attention_heads=width // 64, **sizes)
    return LlamaForCausalLM(config)


class Block(nn.Module):
    def __init__(self, width, causal, heads, expansion):
        super().__init__()
        self.causal, self.heads, inner = causal, heads, expansion * width
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = Residual(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.feed(x + self.mix(attended.transpose(1, 2).flatten(2)))


class Transformer(nn.Module):
    def __init__(self, embed, length, width, depth, outputs, causal, heads=2, expansion=2):
        super().__init__()
        self.embed = embed
        self.pos = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, causal, heads, expansion) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.embed(x) + self.pos)))


def gpt(length, width, depth, tied, tokens=128, **block):
    """Tied, it starts as GPT-2 does; untied, with torch's default initial weights."""
    model = Transformer(nn.Embedding(tokens, width), length, width, depth, tokens, True, **block)
    if tied:
        model.head.weight = model.embed.weight
        for weight in model.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
    return model


class VisionTransformer(Transformer):
    def __init__(self, channels=3, patch=4, patches=16, width=48, depth=2):
        embed = nn.Linear(channels * patch**2, width)
        super().__init__(embed, patches, width, depth, 10, causal=False)
        self.patch = patch

    def forward(self, x):
        return super().forward(F.pixel_unshuffle(x, self.patch).flatten(2).mT).mean(1)


class Lstm(nn.Module):
    def __init__(self, width=96, depth=1):
        super().__init__()
        self.embed = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, width, depth, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, x):
        return self.head(self.lstm(self.embed(x))[0])


class Vae(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.encode, self.decode = mlp(*widths, 32), mlp(16, *reversed(widths))

    def forward(self, x):
        """The negative evidence lower bound, per picture."""
        mean, log_variance = self.encode(x).chunk(2, 1)
        logits = self.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = F.binary_cross_entropy_with_logits(logits, x.flatten(1), reduction="sum")
        return (error + (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2) / len(x)


class MlpDenoiser(nn.Module):
    def __init__(self, pixels):
        super().__init__()
        self.layers = mlp(pixels + 8, 128, 128, pixels, activation=nn.SiLU)

    def forward(self, x, time):
        clock = (time.view(-1, 1) * torch.arange(1, 9) * torch.pi).cos()
        return self.layers(torch.cat([x.flatten(1), clock], 1)).view_as(x)


class ConvDenoiser(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels + 1, 32, 4, stride=2, padding=1),
            Residual(nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1)),
            *(nn.SiLU(), nn.Conv2d(32, 4 * channels, 3, padding=1), nn.PixelShuffle(2)),
        )

    def forward(self, x, time):
        return self.layers(torch.cat([x, time.expand_as(x[:, :1])], 1))


class Factors(nn.Module):
    """Two embedding tables whose rows are multiplied. They start tiny, at a saddle."""

    def __init__(self, rows, columns, rank, deviation):
        super().__init__()
        self.left, self.right = nn.Embedding(rows, rank), nn.Embedding(columns, rank)
        for weight in self.parameters():
            nn.init.normal_(weight, std=deviation)

    def forward(self, rows, columns):
        return (self.left(rows) * self.right(columns)).sum(-1)
