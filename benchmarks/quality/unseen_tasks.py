"""Tasks whose families of networks, and whose data, had no part in the design of the rule."""

from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn

from adlr.lab.task import Task
from benchmarks.quality import data, networks, pretrained, real_tasks, tasks
from benchmarks.quality import unseen_data as unseen
from benchmarks.quality import unseen_networks as nets

ALBERT, WHISPER, FLAN = "albert/albert-base-v2", "openai/whisper-tiny", "google/flan-t5-small"
SECONDS, IGNORED = 2, -100


def _named(names, columns, held_out):
    return (dict(zip(names, split, strict=True)) for split in data.split_columns(columns, held_out))


def name_topic():
    return real_tasks.label_texts(ALBERT, unseen.quotations, held_out=400)


def translate(lora):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(FLAN)
    german, english = zip(*unseen.translations(), strict=True)
    pairs = zip(tokenizer(list(german)).input_ids, tokenizer(list(english)).input_ids, strict=True)
    sources, targets = zip(*[pair for pair in pairs if max(map(len, pair)) <= 14], strict=True)
    inputs = data.padded(sources, 0)
    columns = inputs, (inputs != 0).long(), data.padded(targets, IGNORED)
    splits = _named(("input_ids", "attention_mask", "labels"), columns, 240)
    return Task(partial(real_tasks.load, "Seq2SeqLM", FLAN, lora), *splits)


def _whisper():
    """It listens to two seconds and not to thirty."""
    model = pretrained.load("AutoModelForSpeechSeq2Seq", WHISPER)
    encoder, model.config.max_source_positions = model.model.encoder, 50 * SECONDS
    encoder.embed_positions = nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[: 50 * SECONDS].clone()
    )
    return model


def transcribe():
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(WHISPER, language="it", task="transcribe")
    longest = SECONDS * unseen.HERTZ
    sounds, texts = zip(*[p for p in unseen.prompts() if len(p[0]) <= longest], strict=True)
    features = processor.feature_extractor(
        [sound.numpy() for sound in sounds], sampling_rate=unseen.HERTZ, max_length=longest
    )
    labels = [row[1:13] for row in processor.tokenizer(list(texts)).input_ids]
    spectra = torch.stack([*map(torch.tensor, features.input_features)])
    columns = spectra, data.padded(labels, IGNORED)
    return Task(_whisper, *_named(("input_features", "labels"), columns, 100))


def pronounce(model):
    """An encoder reads a word's letters, and a decoder gives its phonemes."""
    letters, phonemes = unseen.pronunciations()
    before = F.pad(phonemes[:, :-1], (1, 0), value=nets.PHONEMES - 1)
    return Task(
        model, *data.split_columns((letters, before, phonemes.where(before != 0, IGNORED)), 1_000)
    )


def next_byte(model, length):
    return tasks.next_token(model, *data.windows(unseen.german(), length + 1, 400))


def next_sound():
    return tasks.next_token(nets.WaveNet, *data.windows(unseen.speech(), 65, 400))


def denoise_glyphs(model):
    return tasks.denoise(model, [(rows, None) for rows in data.split_rows(unseen.glyphs(), 500)])


def complete_glyphs(model):
    """Half of a character's 16 patches are hidden, and the model draws them."""

    def loss(model, x):
        hidden = F.interpolate((torch.rand(len(x), 1, 4, 4, device=x.device) < 0.5).float(), 16)
        errors = F.softplus(-x * model(x * (1 - hidden)))
        return (errors * hidden).sum() / hidden.sum()

    return tasks.by_loss(model, loss, *data.split_rows(unseen.glyphs(), 1_000))


def sort_quotations():
    texts, topics = zip(*unseen.quotations(), strict=True)
    return Task(
        nets.TextCnn, *data.split_columns((data.bags(texts, 24), torch.tensor(topics)), 1_200)
    )


def match_translations():
    """Two towers, and a contrastive loss within each batch."""

    def loss(model, pair):
        return F.cross_entropy(model(*pair), torch.arange(len(pair[0]), device=pair[0].device))

    sides = [data.bags(side, 10) for side in zip(*unseen.translations(), strict=True)]
    return Task(nets.Towers, *data.split_columns(sides, 2_048), batch_loss=loss)


def diagnose():
    """Thirty measurements of a tumour (Wolberg, Street and Mangasarian), on a wide network."""
    x, y = map(torch.tensor, load_breast_cancer(return_X_y=True))
    model = partial(networks.mlp, 30, 128, 128, 128, 128, 2, activation=nn.SELU)
    return Task(model, *data.split_columns((((x - x.mean(0)) / x.std(0)).float(), y), 360))


def model_glyphs():
    """A normalising flow, by its likelihood."""
    shrunk = F.avg_pool2d(unseen.glyphs(), 2).flatten(1)
    noisy = shrunk + torch.rand(shrunk.shape, generator=torch.Generator().manual_seed(0)) / 2
    return tasks.by_loss(nets.Flow, lambda model, x: model(x), *data.split_rows(noisy, 4_000))
