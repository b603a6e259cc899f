"""Tasks on networks of the sizes that people train, whole and as Transformers builds them."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from adlr.lab.task import Task
from benchmarks.quality import data, networks, pretrained, tasks

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MINILM12 = "sentence-transformers/all-MiniLM-L12-v2"
DISTILBERT, DISTILGPT2 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
RESNET, DINO, GPT2 = "microsoft/resnet-50", "facebook/dinov2-small", "openai-community/gpt2"
ROBERTA, MPNET = "FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2"
T5, SMOLLM, VIT = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M", "google/vit-base-patch16-224"

TOKENS, SIDE = 16, 64  # in a labelled text, and of a picture
WORDS = 2_000  # in the vocabulary of a language model that trains from scratch


def load(kind, name, lora=False, head=None, **options):
    """LoRA goes on every linear layer but the head, which trains whole if it is new."""
    model = pretrained.load(f"AutoModelFor{kind}", name, **options)
    layers = {
        name
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and not name.startswith(head or "lm_head")
    }
    return pretrained.with_lora(model, layers, modules_to_save=head and [head]) if lora else model


@cache
def _labelled_texts(name, pairs, held_out):
    from transformers import AutoTokenizer

    texts, labels = zip(*pairs(), strict=True)
    options = {"truncation": True, "max_length": TOKENS, "padding": True, "return_tensors": "pt"}
    encoded = AutoTokenizer.from_pretrained(name)(list(texts), **options)
    columns = encoded.input_ids, encoded.attention_mask, torch.tensor(labels)
    return data.split_columns(columns, held_out)


def label_texts(name, pairs, examples=None, lora=False, held_out=None):
    count = held_out or (1_000 if pairs is data.docstrings else 2_000)
    train, held_out = _labelled_texts(name, pairs, count)
    classes = int(train[2].max()) + 1
    model = partial(load, "SequenceClassification", name, lora, "classifier", num_labels=classes)
    return tasks.classify(model, (train, held_out), examples)


def _contrast(pictures):
    """The variance of each picture's raw values, which is some 3,000."""
    return data.raw(pictures).flatten(1).var(1, keepdim=True)


def measure_contrast(model):
    return tasks.regress(model, *((x, _contrast(x)) for x, _ in data.cifar(2, 1_000)))


class Regressor(nn.Module):
    """A pretrained network for pictures, with a new head of one output."""

    def __init__(self, name):
        super().__init__()
        self.network = load("ImageClassification", name, num_labels=1)

    def forward(self, pixels):
        return self.network(F.interpolate(pixels, SIDE, mode="bilinear")).logits


def label_pictures(name, lora=False):
    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    resize = {"interpolate_pos_encoding": True} if name == VIT else {}

    def collate(rows):
        pixels, labels = map(torch.stack, zip(*rows, strict=True))
        return {"pixel_values": F.interpolate(pixels, SIDE, mode="bilinear"), **resize}, labels

    model = partial(load, "ImageClassification", name, lora, "classifier", **options)
    splits = (TensorDataset(*split) for split in data.cifar(shrink=1, held_out=2_000))
    return Task(model, *splits, collate=collate)


def _probe(features, splits):
    """One linear layer on a frozen network's features, which are worked out once."""

    def encoded(columns, count):
        *inputs, labels = (column[:count] for column in columns)
        batches = zip(*(column.split(128) for column in inputs), strict=True)
        return torch.cat([features(*batch) for batch in batches]), labels

    with torch.no_grad():
        train, held_out = map(encoded, splits, (4_000, 1_000), strict=True)
    layer = partial(nn.Linear, train[0].shape[1], int(splits[0][-1].max()) + 1)
    return Task(layer, train, held_out)


@cache
def probe_pictures(name):
    body = pretrained.load("AutoModel", name)

    def features(pixels):
        return body(F.interpolate(pixels, SIDE, mode="bilinear")).pooler_output.flatten(1)

    return _probe(features, data.cifar(shrink=1, held_out=2_000))


def probe_contrast(name):
    probe, pictures = probe_pictures(name), data.cifar(shrink=1, held_out=2_000)
    pairs = zip((probe.train, probe.test), pictures, strict=True)
    splits = [(features, _contrast(x[: len(features)])) for (features, _), (x, _) in pairs]
    return tasks.regress(partial(nn.Linear, probe.train[0].shape[1], 1), *splits)


@cache
def probe_texts(name, pairs):
    body = pretrained.load("AutoModel", name)
    splits = _labelled_texts(name, pairs, 2_000)
    return _probe(lambda tokens, mask: body(tokens, mask).last_hidden_state[:, 0], splits)


@cache
def probe_embeddings(name, pairs):
    """Of unit length, as a search index holds them, so each feature is faint."""
    body = pretrained.load("AutoModel", name)

    def features(tokens, mask):
        return F.normalize((body(tokens, mask).last_hidden_state * mask[..., None]).sum(1))

    return _probe(features, _labelled_texts(name, pairs, 2_000))


def continue_texts(name, kind, examples=None, lora=False):
    train, held_out = data.windows(data.tokenised(name, data.text(kind)[:500_000]), 33, 200)
    return tasks.next_token(partial(load, "CausalLM", name, lora), train[:examples], held_out)


def finish_texts(name, kind, examples=None):
    """An encoder reads the first half of a passage, and a decoder writes the second."""
    train, held_out = data.windows(data.tokenised(name, data.text(kind)[:500_000]), 32, 400)
    splits = (rows.chunk(2, 1) for rows in (train[:examples], held_out))
    return Task(partial(load, "Seq2SeqLM", name), *splits)


def wide_gpt(width, depth, tied):
    model = partial(networks.gpt, 32, width, depth, tied, heads=width // 64, expansion=4)
    return tasks.next_character(model, "code", 32)


def wide_llama(width, depth):
    tokens, _ = data.frequent(data.tokenised(SMOLLM, data.text("glosses")), WORDS)
    model = partial(networks.llama, width, depth, WORDS)
    return tasks.next_token(model, *data.windows(tokens, 33, 600))


def wide_encoder():
    """torch's own encoder layers, whose norms come after the sums: they need a warm-up most."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True)
    model = networks.VisionTransformer(width=256, depth=0)
    model.blocks = nn.TransformerEncoder(layer, 4)
    return model


def deep_encoder():
    """Twelve such layers, which collapse at rates that four of them bear."""
    layers = [nn.TransformerEncoderLayer(96, 4, 256, 0, batch_first=True) for _ in range(12)]
    model = networks.VisionTransformer(width=96, depth=0)
    model.blocks = nn.Sequential(*layers)
    return model
