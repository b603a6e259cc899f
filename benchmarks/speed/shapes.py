"""The parameter shapes of well-known models."""


def paper():
    convolutions = [(32, 3, 5, 5), (32, 32, 5, 5), (64, 32, 5, 5)]
    return [shape for weight in [*convolutions, (10, 1024)] for shape in (weight, weight[:1])]


def _from_transformers(model, config, **sizes):
    import torch
    import transformers

    with torch.device("meta"):
        built = getattr(transformers, model)(
            getattr(transformers, config)(num_labels=1_000, **sizes)
        )
    return [tuple(weight.shape) for weight in built.parameters()]


SMALL = {"hidden_size": 384, "num_attention_heads": 6}
SHAPES = {
    "paper": paper,
    "resnet50": lambda: _from_transformers("ResNetForImageClassification", "ResNetConfig"),
    "gpt2": lambda: _from_transformers("GPT2LMHeadModel", "GPT2Config"),
    "vit-small": lambda: _from_transformers("Dinov2Model", "Dinov2Config", **SMALL),
    "lora": lambda: [(8, 768), (768, 8)] * 500,
}
