"""Tasks on networks of the sizes that people train, whole and as Transformers builds them."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.quality import data, networks, pretrained, tasks

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MINILM12 = "sentence-transformers/all-MiniLM-L12-v2"
DISTILBERT, DISTILGPT2 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
RESNET, DINO, GPT2 = "microsoft/resnet-50", "facebook/dinov2-small", "openai-community/gpt2"
ROBERTA, MPNET = "FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2"
T5, SMOLLM, VIT = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M", "google/vit-base-patch16-224"

TOKENS, SIDE = 16, 64  # in a labelled text, and of a picture
WORDS = 2_000  # in the vocabulary of a language model that trains from scratch


def _adapted(model, lora, head=None):
    """LoRA on every linear layer but the head, which trains whole if it is new."""
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    layers = {
        name
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and not name.startswith(head or "lm_head")
    }
    config = LoraConfig(r=8, lora_alpha=16, target_modules=layers, modules_to_save=head and [head])
    return get_peft_model(model, config)


@cache
def _labelled_texts(name, pairs, held_out):
    from transformers import AutoTokenizer

    texts, labels = zip(*pairs(), strict=True)
    options = {"truncation": True, "max_length": TOKENS, "padding": True, "return_tensors": "pt"}
    encoded = AutoTokenizer.from_pretrained(name)(list(texts), **options)
    columns = encoded.input_ids, encoded.attention_mask, torch.tensor(labels)
    return tuple(zip(*(data.split_rows(column, held_out) for column in columns), strict=True))


def label_texts(name, pairs, examples=None, lora=False):
    train, held_out = _labelled_texts(name, pairs, 1_000 if pairs is data.docstrings else 2_000)
    classes = int(train[2].max()) + 1
    model = pretrained.load("AutoModelForSequenceClassification", name, num_labels=classes)

    def predict(model, tokens, mask, labels):
        return model(input_ids=tokens, attention_mask=mask).logits, labels

    train = tuple(column[:examples] for column in train)
    return tasks.predicting(_adapted(model, lora, "classifier"), predict, train, held_out)


def label_pictures(name, examples=None, lora=False):
    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    model = pretrained.load("AutoModelForImageClassification", name, **options)
    resize = {"interpolate_pos_encoding": True} if name == VIT else {}

    def predict(model, pixels, labels):
        return model(F.interpolate(pixels, SIDE, mode="bilinear"), **resize).logits, labels

    train, held_out = data.cifar(shrink=1, held_out=2_000)
    train = tuple(column[:examples] for column in train)
    return tasks.predicting(_adapted(model, lora, "classifier"), predict, train, held_out)


def continue_texts(name, kind, examples=None, lora=False):
    train, held_out = data.windows(data.tokenised(name, data.text(kind)[:500_000]), 33, 200)
    model = _adapted(pretrained.load("AutoModelForCausalLM", name), lora)
    return tasks.next_token(model, train[:examples], held_out)


def finish_texts(name, kind, examples=None):
    """An encoder reads the first half of a passage, and a decoder writes the second."""

    def predict(model, tokens):
        given, wanted = (half.contiguous() for half in tokens.chunk(2, 1))
        return model(input_ids=given, labels=wanted).logits.flatten(0, 1), wanted.flatten()

    train, held_out = data.windows(data.tokenised(name, data.text(kind)[:500_000]), 32, 400)
    model = pretrained.load("AutoModelForSeq2SeqLM", name)
    return tasks.predicting(model, predict, (train[:examples],), (held_out,))


def wide_gpt(width, depth, tied):
    model = networks.gpt(32, width, depth, tied, heads=width // 64, expansion=4)
    return tasks.next_character(model, "code", 32)


def wide_llama(width, depth):
    tokens, _ = data.frequent(data.tokenised(SMOLLM, data.text("glosses")), WORDS)
    return tasks.next_token(networks.llama(width, depth, WORDS), *data.windows(tokens, 33, 600))


def wide_encoder():
    """torch's own encoder layers, whose norms come after the sums: they need a warm-up most."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True)
    model = networks.VisionTransformer(width=256, depth=0)
    model.blocks = nn.TransformerEncoder(layer, 4)
    return tasks.classify(model, data.cifar())
