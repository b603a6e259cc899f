"""The optimizer's share of a run in each framework: `python -m benchmarks.speed.frameworks`.

A model of 7M weights trains on one short text at a time, so that its step counts for much.
"""

import logging
import tempfile
import time
import warnings
from functools import partial

import lightning
import pandas as pd
import torch
import transformers
import typer

import adlr
from adlr.integrations.lightning import RateMonitor
from adlr.integrations.transformers import log_applied_rate

SIZES = {"hidden_size": 320, "intermediate_size": 864, "num_hidden_layers": 5, "vocab_size": 1_000}
EXTRAS = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
OPTIMIZERS = {
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    "auto, fine-tuning": partial(adlr.auto, pretrained=True),
    "Adaptive(fused AdamW)": lambda model: adlr.Adaptive(OPTIMIZERS["fused AdamW"](model)),
}


def plain_loop(model, optimizer, texts):
    for text in texts:
        optimizer.zero_grad()
        model(text[None], labels=text[None]).loss.backward()
        optimizer.step()


def with_transformers(model, optimizer, texts):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no"}
        args = transformers.TrainingArguments(folder, **settings, disable_tqdm=True)
        rows = [{"input_ids": text, "labels": text} for text in texts]
        trainer = transformers.Trainer(
            model, args, train_dataset=rows, optimizers=(optimizer, None)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if not isinstance(optimizer, torch.optim.AdamW):
            log_applied_rate(trainer)
        trainer.train()


def with_lightning(model, optimizer, texts):
    module = lightning.LightningModule()
    module.model, module.configure_optimizers = model, lambda: optimizer
    module.training_step = lambda text: model(text, labels=text).loss
    quiet = dict.fromkeys(EXTRAS, False)
    with tempfile.TemporaryDirectory() as folder:
        logger = lightning.pytorch.loggers.CSVLogger(folder)
        trainer = lightning.Trainer(max_epochs=1, logger=logger, callbacks=[RateMonitor()], **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(texts))


def main(steps: int = 500):
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    config, rows = transformers.LlamaConfig(**SIZES, num_attention_heads=5), {}
    for run in (plain_loop, with_transformers, with_lightning):
        for name, build in OPTIMIZERS.items():
            for length in (2, steps):  # the first loads the framework
                torch.manual_seed(0)
                model, texts = (
                    transformers.LlamaForCausalLM(config),
                    torch.randint(1_000, (length, 8)),
                )
                start = time.perf_counter()
                run(model, build(model), texts)
            rows.setdefault(run.__name__, {})[name] = time.perf_counter() - start
    seconds = pd.DataFrame(rows)
    print(seconds.to_markdown(floatfmt=".1f"), end="\n\n")
    print((seconds / seconds.iloc[0]).to_markdown(floatfmt=".2f"))


if __name__ == "__main__":
    typer.run(main)
