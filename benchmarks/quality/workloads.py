"""The workloads, in sets. Nothing is chosen on the unseen sets or the sweeps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn

from adlr.lab.task import Task
from benchmarks.quality import awkward_tasks as awkward
from benchmarks.quality import data, networks, ppo, tasks
from benchmarks.quality import real_tasks as real
from benchmarks.quality import unseen_networks as nets
from benchmarks.quality import unseen_tasks as unseen


class Workload(NamedTuple):
    task: Callable[[], Task]
    steps: int
    batch: int | None  # None is the whole training set
    weight_decay: float = 0.0
    clip: float | None = None
    pretrained: bool = False
    real_size: bool = False  # runs under bfloat16 autocast, where that is fast
    declared: int | None = None  # the length that optimizers are told, if the run stops earlier
    goal: str = "loss"  # or "accuracy": what a rival's grid picks its rate by
    checks: int = 0  # on half of the held-out data; with none, all of it is scored at the end
    against: str | None = None  # the longer workload on which its rivals run


def fine_tuning(task, batch):
    return Workload(task, 200, batch, clip=1.0, pretrained=True)


SMALL_DEVELOP = {
    "cnn": Workload(lambda: tasks.classify(networks.plain_cnn, data.cifar()), 1_000, 32),
    "norm-cnn-short": Workload(
        lambda: tasks.classify(networks.norm_cnn, data.fashion()), 250, 64, 0.05
    ),
    "gpt-tied": Workload(
        lambda: tasks.next_character(partial(networks.gpt, 24, 48, 2, tied=True), "code", 24),
        1_000,
        8,
        0.1,
    ),
    "mlp-long": Workload(
        lambda: tasks.classify(partial(networks.mlp, 196, 48, 10), data.fashion(), 20_000),
        20_000,
        32,
        0.1,
    ),
    "diffusion-mlp": Workload(
        lambda: tasks.denoise(partial(networks.MlpDenoiser, 196), data.fashion()), 1_500, 64
    ),
    "factorisation": Workload(tasks.factorise, 1_500, 256),
    "sines-full-batch": Workload(tasks.fit_picture, 1_000, None),
    "diabetes-unscaled": Workload(tasks.diabetes, 500, 16),
    "pythia-4-epochs": fine_tuning(lambda: tasks.tune_pythia("prose", examples=200), 4),
    "bert-1-epoch": fine_tuning(lambda: tasks.tune_bert("code"), 8),
    "bert-head-4-epochs": fine_tuning(lambda: tasks.name_package(examples=400), 8),
    "bert-lora": fine_tuning(lambda: tasks.tune_bert("code", lora=True), 8),
    "resnet": Workload(lambda: tasks.classify(networks.residual_cnn, data.cifar()), 800, 32, 0.05),
    "vit": Workload(
        lambda: tasks.classify(networks.VisionTransformer, data.cifar()), 800, 24, 0.05
    ),
    "gpt": Workload(
        lambda: tasks.next_character(partial(networks.gpt, 32, 48, 2, tied=False), "prose", 32),
        800,
        8,
        0.01,
    ),
    "lstm": Workload(lambda: tasks.next_character(networks.Lstm, "code", 24), 800, 12, clip=1.0),
    "mlp-batch-2": Workload(
        lambda: tasks.classify(partial(networks.mlp, 196, 48, 48, 10), data.fashion()), 6_000, 2
    ),
    "vae": Workload(tasks.autoencode, 2_000, 64),
    "diffusion-conv": Workload(
        lambda: tasks.denoise(networks.ConvDenoiser, data.cifar()), 800, 16, 0.01
    ),
    "inpainting-unscaled": Workload(tasks.inpaint, 1_500, 128),
    "skip-gram": Workload(tasks.skip_gram, 1_500, 256),
    "bag-of-words": Workload(lambda: tasks.sort_glosses(64, 96), 800, 64, checks=10),
    "bag-of-words-deep": Workload(lambda: tasks.sort_glosses(64, 96, 96, 96), 800, 64, checks=10),
    "gpt-words-untied": Workload(lambda: tasks.next_word(tied=False), 600, 8, 0.1, checks=10),
    "pythia-1-epoch": fine_tuning(lambda: tasks.tune_pythia("code"), 4),
    "bert-4-epochs": fine_tuning(lambda: tasks.tune_bert("prose", examples=400), 8),
    "pythia-lora": fine_tuning(lambda: tasks.tune_pythia("code", lora=True), 4),
}

SMALL_REPORT = {
    "cnn-batch-256": Workload(
        lambda: tasks.classify(networks.pooled_cnn, data.fashion()), 300, 256
    ),
    "resnet-fashion": Workload(
        lambda: tasks.classify(partial(networks.residual_cnn, 1), data.fashion()), 1_200, 16, 0.01
    ),
    "vit-fashion": Workload(
        lambda: tasks.classify(
            partial(networks.VisionTransformer, 1, 2, 49, 32, 1), data.fashion()
        ),
        600,
        32,
        0.1,
    ),
    "gpt-words": Workload(tasks.next_word, 800, 8, 0.1, clip=1.0),
    "lstm-deep": Workload(
        lambda: tasks.next_character(partial(networks.Lstm, 64, 2), "prose", 16), 1_500, 8, 0.01
    ),
    "mlp-batch-8": Workload(
        lambda: tasks.classify(partial(networks.mlp, 768, 64, 32, 10), data.cifar()), 4_000, 8, 0.01
    ),
    "vae-cifar": Workload(tasks.autoencode_grey, 1_200, 32),
    "diffusion-fashion": Workload(
        lambda: tasks.denoise(partial(networks.ConvDenoiser, 1), data.fashion()), 1_000, 12
    ),
    "colouring-unscaled": Workload(tasks.colour, 2_500, 32),
    "word-vectors": Workload(lambda: tasks.skip_gram("prose", 32, 0.05), 2_500, 48),
    "bert-head-1-epoch": fine_tuning(lambda: tasks.name_package(examples=None), 16),
    "pythia-3-epochs": fine_tuning(lambda: tasks.tune_pythia("code", examples=266), 4),
    "pythia-lora-prose": fine_tuning(lambda: tasks.tune_pythia("prose", lora=True), 4),
}


def classifier(task, steps, declared=None):
    return Workload(task, steps, 16, 0.01, 1.0, True, True, declared, "accuracy")


def language_model(task, steps=100, declared=None):
    return Workload(task, steps, 4, 0.01, 1.0, True, True, declared)


def from_scratch(task, steps, batch, declared=None):
    return Workload(task, steps, batch, 0.1, 1.0, False, True, declared)


REAL_DEVELOP = {
    "minilm-1-epoch": classifier(lambda: real.label_texts(real.MINILM, data.docstrings), 120),
    "minilm-4-epochs": classifier(
        lambda: real.label_texts(real.MINILM, data.docstrings, 1_200), 300
    ),
    "minilm-of-100000": classifier(
        lambda: real.label_texts(real.MINILM, data.docstrings), 300, 100_000
    ),
    "e5-1-epoch": classifier(lambda: real.label_texts(real.E5, data.docstrings), 120),
    "e5-lora": classifier(lambda: real.label_texts(real.E5, data.docstrings, lora=True), 150),
    "minilm12-lora": classifier(
        lambda: real.label_texts(real.MINILM12, data.docstrings, lora=True), 150
    ),
    "roberta-lora": classifier(
        lambda: real.label_texts(real.ROBERTA, data.glosses, lora=True), 150
    ),
    "distilbert-of-5000": classifier(
        lambda: real.label_texts(real.DISTILBERT, data.docstrings), 200, 5_000
    ),
    "resnet50-1-epoch": classifier(lambda: real.label_pictures(real.RESNET), 150),
    "dino-1-epoch": classifier(lambda: real.label_pictures(real.DINO), 150),
    "dino-lora": classifier(lambda: real.label_pictures(real.DINO, lora=True), 150),
    "distilgpt2-1-epoch": language_model(lambda: real.continue_texts(real.DISTILGPT2, "code")),
    "distilgpt2-4-epochs": language_model(
        lambda: real.continue_texts(real.DISTILGPT2, "prose", 100)
    ),
    "distilgpt2-lora": language_model(
        lambda: real.continue_texts(real.DISTILGPT2, "code", lora=True)
    ),
    "distilgpt2-lora-4-epochs": language_model(
        lambda: real.continue_texts(real.DISTILGPT2, "prose", 100, lora=True)
    ),
    "gpt2-4-epochs": language_model(lambda: real.continue_texts(real.GPT2, "code", 100)),
    "gpt-256": from_scratch(lambda: real.wide_gpt(256, 4, tied=True), 600, 16),
    "gpt-256-long": from_scratch(lambda: real.wide_gpt(256, 4, tied=True), 2_000, 32),
    "gpt-512": from_scratch(lambda: real.wide_gpt(512, 3, tied=False), 300, 16),
    "encoder-256": from_scratch(lambda: tasks.classify(real.wide_encoder, data.cifar()), 500, 32),
    "encoder-deep": from_scratch(lambda: tasks.classify(real.deep_encoder, data.cifar()), 250, 16),
    "lstm-512": from_scratch(
        lambda: tasks.next_character(partial(networks.Lstm, 512, 2), "code", 24), 300, 16
    ),
    "resnet9": from_scratch(lambda: tasks.classify(networks.resnet9, data.cifar()), 600, 64),
}

REAL_REPORT = {
    "roberta-1-epoch": classifier(lambda: real.label_texts(real.ROBERTA, data.glosses), 150),
    "mpnet-3-epochs": classifier(lambda: real.label_texts(real.MPNET, data.glosses, 800), 150),
    "mpnet-of-5000": classifier(lambda: real.label_texts(real.MPNET, data.glosses), 200, 5_000),
    "vit-base-1-epoch": classifier(lambda: real.label_pictures(real.VIT), 100),
    "vit-base-lora": classifier(lambda: real.label_pictures(real.VIT, lora=True), 100),
    "smollm-1-epoch": language_model(lambda: real.continue_texts(real.SMOLLM, "glosses")),
    "smollm-4-epochs": language_model(lambda: real.continue_texts(real.SMOLLM, "glosses", 100)),
    "smollm-lora": language_model(lambda: real.continue_texts(real.SMOLLM, "glosses", lora=True)),
    "t5-4-epochs": language_model(lambda: real.finish_texts(real.T5, "glosses", 100)),
    "t5-of-100000": language_model(lambda: real.finish_texts(real.T5, "glosses"), 200, 100_000),
    "llama-256": from_scratch(lambda: real.wide_llama(256, 4), 600, 16),
    "llama-512": from_scratch(lambda: real.wide_llama(512, 4), 300, 16),
    "wide-resnet": from_scratch(
        lambda: tasks.classify(networks.wide_resnet, data.cifar()), 600, 64
    ),
}


def by_accuracy(task, steps, batch, **settings):
    return Workload(task, steps, batch, goal="accuracy", **settings)


AWKWARD_DEVELOP = {
    "ppo": by_accuracy(lambda: ppo.balance(64, 0.5, orthogonal=False), 960, None, clip=0.5),
    "shuffled-pixels": by_accuracy(lambda: awkward.shuffled_pixels(2_400), 4_000, 32),
    "unfreezing-tiny": by_accuracy(
        lambda: awkward.unfreezing(tasks.name_package(None), "head", 540), 900, 16, pretrained=True
    ),
    "unfreezing-minilm": classifier(
        lambda: awkward.unfreezing(
            real.label_texts(real.MINILM, data.docstrings), "classifier", 180
        ),
        300,
    ),
    "albert-of-5000": Workload(unseen.name_topic, 600, 8, 0.01, 1.0, True, True, 5_000, checks=4),
    "fitted-digits": by_accuracy(awkward.fitted_digits, 2_000, None, weight_decay=0.01),
    "plateau": Workload(lambda: awkward.product(2, nn.Tanh), 300, 32),
    "large-table": by_accuracy(
        lambda: tasks.classify(partial(awkward.WithCategory, 196, 64, 64, 64, 10), data.fashion()),
        1_000,
        64,
    ),
    "linear-diabetes": Workload(lambda: tasks.diabetes(hidden=()), 300, 32),
    "gan": Workload(lambda: awkward.gan(awkward.mlp_gan), 3_000, 64),
    "deep-gan": Workload(lambda: awkward.gan(awkward.deep_mlp_gan), 3_000, 64),
    "deep-gan-of-100000": Workload(
        lambda: awkward.gan(awkward.deep_mlp_gan), 10_000, 64, declared=100_000
    ),
    "normed-gan": Workload(lambda: awkward.gan(awkward.normed_mlp_gan), 3_000, 64),
}

AWKWARD_REPORT = {
    "ppo-long-pole": by_accuracy(
        lambda: ppo.balance(128, 1.0, orthogonal=True), 960, None, clip=0.5
    ),
    "turned-pictures": by_accuracy(lambda: awkward.turned_pictures(1_800), 3_000, 32),
    "unfreezing-mpnet": classifier(
        lambda: awkward.unfreezing(real.label_texts(real.MPNET, data.glosses), "classifier", 150),
        250,
    ),
    "resnet9-corrupt-target": Workload(
        lambda: awkward.with_a_corrupt_target(
            real.measure_contrast(partial(networks.resnet9, 1)), 150
        ),
        steps=300,
        batch=16,
        real_size=True,
    ),
    "fitted-pictures": by_accuracy(awkward.fitted_pictures, 2_000, 100, weight_decay=0.01),
    "plateau-of-three": Workload(lambda: awkward.product(3, nn.SiLU), 600, 32),
    "large-table-cifar": by_accuracy(
        lambda: tasks.classify(partial(awkward.WithCategory, 768, 128, 64, 10), data.cifar()),
        1_500,
        64,
    ),
    "conv-gan": Workload(lambda: awkward.gan(awkward.conv_gan), 2_000, 32),
    "plain-conv-gan": Workload(lambda: awkward.gan(awkward.plain_conv_gan), 2_000, 32),
    "wide-gan": Workload(lambda: awkward.gan(awkward.wide_mlp_gan), 2_000, 64),
}

FAR = {
    "probe-dino": Workload(lambda: real.probe_pictures(real.DINO), 300, 64, 0.01),
    "probe-resnet50": Workload(lambda: real.probe_pictures(real.RESNET), 1_000, 32, 0.01),
    "probe-mpnet": Workload(lambda: real.probe_texts(real.MPNET, data.glosses), 300, 64, 0.01),
    "probe-embeddings": Workload(
        lambda: real.probe_embeddings(real.MINILM, data.glosses), 1_000, 16, 0.01
    ),
    "probe-contrast": Workload(lambda: real.probe_contrast(real.RESNET), 1_000, 8),
    "probe-contrast-l1": Workload(
        lambda: tasks.under_l1(tasks.centred(real.probe_contrast(real.RESNET))), 2_000, 4
    ),
    "linear-inpainting": Workload(lambda: tasks.inpaint(hidden=()), 1_000, 64),
    "diabetes-times-1000": Workload(lambda: tasks.diabetes(unit=1e-3), 1_000, 16),
    "diabetes-l1": Workload(lambda: tasks.under_l1(tasks.diabetes(unit=1e-3)), 1_000, 16),
    "linear-diabetes-l1": Workload(
        lambda: tasks.under_l1(tasks.centred(tasks.diabetes(hidden=(), unit=1e-3))), 150, 16
    ),
    "linear-inpainting-clipped": Workload(lambda: tasks.inpaint(hidden=()), 1_000, 64, clip=1.0),
    "resnet9-contrast-l1": from_scratch(
        lambda: tasks.under_l1(real.measure_contrast(partial(networks.resnet9, 1))), 400, 16
    ),
    "dino-contrast": Workload(
        lambda: real.measure_contrast(partial(real.Regressor, real.DINO)),
        steps=150,
        batch=8,
        clip=1.0,
        pretrained=True,
        real_size=True,
    ),
    "ppo-large-rewards": by_accuracy(
        lambda: ppo.balance(128, 1.0, orthogonal=True, reward=300), 960, None
    ),
}


def checked(task, steps, batch, weight_decay=0.01, **settings):
    return Workload(task, steps, batch, weight_decay, 1.0, checks=10, **settings)


def checked_fine_tuning(task, steps, batch):
    return checked(task, steps, batch, pretrained=True, real_size=True)


def checked_from_scratch(task, steps, batch):
    return checked(task, steps, batch, 0.1, real_size=True)


UNSEEN_REAL = {
    "albert-topics": checked_fine_tuning(unseen.name_topic, 100, 8),
    "whisper-italian": checked_fine_tuning(unseen.transcribe, 100, 4),
    "flan-german": checked_fine_tuning(lambda: unseen.translate(lora=False), 100, 8),
    "flan-german-lora": checked_fine_tuning(lambda: unseen.translate(lora=True), 100, 8),
    "bart-phonemes": checked_from_scratch(lambda: unseen.pronounce(nets.Bart), 300, 32),
    "mixer-256": checked_from_scratch(
        lambda: unseen.complete_glyphs(partial(nets.Mixer, 256, 4)), 300, 32
    ),
    "gru-512": checked_from_scratch(
        lambda: unseen.next_byte(partial(nets.Gru, 512, 2), 24), 300, 16
    ),
    "u-net": checked_from_scratch(lambda: unseen.denoise_glyphs(nets.UNet), 300, 16),
}

UNSEEN_SMALL = {
    "gru-phonemes": checked(lambda: unseen.pronounce(nets.AttendingGru), 600, 32),
    "gru-german": checked(lambda: unseen.next_byte(partial(nets.Gru, 96, 1), 24), 800, 16),
    "mixer-48": checked(lambda: unseen.complete_glyphs(partial(nets.Mixer, 48, 2)), 600, 32),
    "wavenet": checked(unseen.next_sound, 800, 8),
    "text-cnn": checked(unseen.sort_quotations, 1_500, 32),
    "two-towers": checked(unseen.match_translations, 1_000, 128),
    "tumours": checked(unseen.diagnose, 400, 16),
    "flow": checked(unseen.model_glyphs, 1_200, 64),
}


def shortened(name, parts):
    whole = UNSEEN_REAL[name]
    return whole._replace(steps=whole.steps // parts, against=name)


SHORTENED = {
    f"{name}-{word}": shortened(name, parts)
    for name, workload in UNSEEN_REAL.items()
    for word, parts in (("third", 3), ("half", 2))
    if not workload.pretrained
}


def sweep(width, steps):
    model = partial(networks.gpt, 16, width, 2, True, nets.BYTES, heads=width // 32, expansion=4)
    return checked(lambda: unseen.next_byte(model, 16), steps, 8, 0.1)


WIDTHS = {f"width-{width}": sweep(width, 300) for width in (64, 128, 256, 512, 1_024)}
LENGTHS = {f"length-{steps}": sweep(32, steps) for steps in (100, 500, 2_500, 10_000, 50_000)}

SETS = {
    "unseen-real": UNSEEN_REAL,
    "unseen-small": UNSEEN_SMALL,
    "shortened": SHORTENED,
    "widths": WIDTHS,
    "lengths": LENGTHS,
    "real": REAL_REPORT,
    "awkward": AWKWARD_REPORT,
    "far": FAR,
    "small": SMALL_REPORT,
    "real-develop": REAL_DEVELOP,
    "awkward-develop": AWKWARD_DEVELOP,
    "small-develop": SMALL_DEVELOP,
}
WORKLOADS = {name: workload for some in SETS.values() for name, workload in some.items()}
