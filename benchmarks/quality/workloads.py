"""The workloads. Constants are chosen on DEVELOP alone; one that shapes them moves there."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.quality import data, networks, tasks


class Workload(NamedTuple):
    task: Callable[[], tasks.Task]
    steps: int
    batch: int | None  # None is the whole training set
    weight_decay: float = 0.0
    clip: float | None = None
    pretrained: bool = False


def fine_tuning(task, batch):
    return Workload(task, 200, batch, clip=1.0, pretrained=True)


DEVELOP = {
    "cnn": Workload(lambda: tasks.classify(networks.plain_cnn(), data.cifar()), 1_000, 32),
    "norm-cnn-short": Workload(
        lambda: tasks.classify(networks.norm_cnn(), data.fashion()), 250, 64, 0.05
    ),
    "gpt-tied": Workload(
        lambda: tasks.next_character(networks.gpt(24, 48, 2, tied=True), "code", 24), 1_000, 8, 0.1
    ),
    "mlp-long": Workload(
        lambda: tasks.classify(networks.mlp(196, 48, 10), data.fashion(), 20_000), 20_000, 32, 0.1
    ),
    "diffusion-mlp": Workload(
        lambda: tasks.denoise(networks.MlpDenoiser(196), data.fashion()), 1_500, 64
    ),
    "factorisation": Workload(tasks.factorise, 1_500, 256),
    "sines-full-batch": Workload(tasks.fit_picture, 1_000, None),
    "diabetes-unscaled": Workload(tasks.diabetes, 500, 16),
    "pythia-4-epochs": fine_tuning(lambda: tasks.tune_pythia("prose", examples=200), 4),
    "bert-1-epoch": fine_tuning(lambda: tasks.tune_bert("code"), 8),
    "bert-head-4-epochs": fine_tuning(lambda: tasks.name_package(examples=400), 8),
    "bert-lora": fine_tuning(lambda: tasks.tune_bert("code", lora=True), 8),
    "resnet": Workload(
        lambda: tasks.classify(networks.residual_cnn(), data.cifar()), 800, 32, 0.05
    ),
    "vit": Workload(
        lambda: tasks.classify(networks.VisionTransformer(), data.cifar()), 800, 24, 0.05
    ),
    "gpt": Workload(
        lambda: tasks.next_character(networks.gpt(32, 48, 2, tied=False), "prose", 32), 800, 8, 0.01
    ),
    "lstm": Workload(lambda: tasks.next_character(networks.Lstm(), "code", 24), 800, 12, clip=1.0),
    "mlp-batch-2": Workload(
        lambda: tasks.classify(networks.mlp(196, 48, 48, 10), data.fashion()), 6_000, 2
    ),
    "vae": Workload(tasks.autoencode, 2_000, 64),
    "diffusion-conv": Workload(
        lambda: tasks.denoise(networks.ConvDenoiser(), data.cifar()), 800, 16, 0.01
    ),
    "inpainting-unscaled": Workload(tasks.inpaint, 1_500, 128),
    "skip-gram": Workload(tasks.skip_gram, 1_500, 256),
    "pythia-1-epoch": fine_tuning(lambda: tasks.tune_pythia("code"), 4),
    "bert-4-epochs": fine_tuning(lambda: tasks.tune_bert("prose", examples=400), 8),
    "pythia-lora": fine_tuning(lambda: tasks.tune_pythia("code", lora=True), 4),
}

REPORT = {
    "cnn-batch-256": Workload(
        lambda: tasks.classify(networks.pooled_cnn(), data.fashion()), 300, 256
    ),
    "resnet-fashion": Workload(
        lambda: tasks.classify(networks.residual_cnn(1), data.fashion()), 1_200, 16, 0.01
    ),
    "vit-fashion": Workload(
        lambda: tasks.classify(networks.VisionTransformer(1, 2, 49, 32, 1), data.fashion()),
        600,
        32,
        0.1,
    ),
    "gpt-words": Workload(tasks.next_word, 800, 8, 0.1, clip=1.0),
    "lstm-deep": Workload(
        lambda: tasks.next_character(networks.Lstm(64, 2), "prose", 16), 1_500, 8, 0.01
    ),
    "mlp-batch-8": Workload(
        lambda: tasks.classify(networks.mlp(768, 64, 32, 10), data.cifar()), 4_000, 8, 0.01
    ),
    "vae-cifar": Workload(tasks.autoencode_grey, 1_200, 32),
    "diffusion-fashion": Workload(
        lambda: tasks.denoise(networks.ConvDenoiser(1), data.fashion()), 1_000, 12
    ),
    "colouring-unscaled": Workload(tasks.colour, 2_500, 32),
    "word-vectors": Workload(lambda: tasks.skip_gram("prose", 32, 0.05), 2_500, 48),
    "bert-head-1-epoch": fine_tuning(lambda: tasks.name_package(examples=None), 16),
    "pythia-3-epochs": fine_tuning(lambda: tasks.tune_pythia("code", examples=266), 4),
    "pythia-lora-prose": fine_tuning(lambda: tasks.tune_pythia("prose", lora=True), 4),
}

WORKLOADS = DEVELOP | REPORT
