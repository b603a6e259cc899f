"""The parameter shapes of well-known models."""


def paper():
    convolutions = [(32, 3, 5, 5), (32, 32, 5, 5), (64, 32, 5, 5)]
    return [shape for weight in [*convolutions, (10, 1024)] for shape in (weight, weight[:1])]


def _from_transformers(model, config):
    import torch
    import transformers

    with torch.device("meta"):
        built = getattr(transformers, model)(getattr(transformers, config)(num_labels=1_000))
    return [tuple(weight.shape) for weight in built.parameters()]


SHAPES = {
    "paper": paper,
    "resnet50": lambda: _from_transformers("ResNetForImageClassification", "ResNetConfig"),
    "gpt2": lambda: _from_transformers("GPT2LMHeadModel", "GPT2Config"),
    "lora": lambda: [(8, 768), (768, 8)] * 500,
}
