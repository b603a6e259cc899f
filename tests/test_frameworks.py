"""The recipes of docs/frameworks.md: each trains, logs the applied rate, and resumes exactly."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from harness import batch, flat, held_out, loss_on, network, setup, train, trained
from lightning.pytorch.loggers import CSVLogger
from peft import LoraConfig, get_peft_model
from snippets import run_recipe
from torch.optim.optimizer import register_optimizer_step_post_hook

import adlr
from adlr.integrations.transformers import log_applied_rate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def applied():
    rates = []
    with register_optimizer_step_post_hook(lambda o, *_: rates.append(adlr.current_lr(o))):
        yield rates


def fit_lightning(folder, checkpoint=None):
    logged = []

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step):
            logged.append(metrics["adlr/lr"])

    settings = {"logger": Logger(folder), "log_every_n_steps": 1, "max_epochs": 2}
    settings |= {"enable_progress_bar": False, "accelerator": "cpu"}
    names = run_recipe("Lightning", adlr=adlr, lightning=lightning, settings=settings)

    class Module(lightning.LightningModule):
        configure_optimizers = names["configure_optimizers"]

        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, data, index):
            return loss_on(self.net, *batch(self.global_step))

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(folder / f"{self.current_epoch}.ckpt")

    module = Module()
    names["trainer"].fit(module, torch.utils.data.DataLoader(range(100)), ckpt_path=checkpoint)
    return module.net, logged


def test_lightning(tmp_path, applied):
    model, logged = fit_lightning(tmp_path)
    assert held_out(model) < 0.2
    assert logged == pytest.approx(applied)
    assert flat(model).equal(flat(trained("adamw", 200, total_steps=200)[0]))
    resumed, logged_again = fit_lightning(tmp_path / "again", tmp_path / "0.ckpt")
    assert logged_again == logged[100:]
    assert flat(resumed).equal(flat(model))


def fit_transformers(folder, variant, checkpoint=None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if variant == "lora":
        model = get_peft_model(
            model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        )
    counting = [(torch.arange(10) + start) % 20 for start in range(20)] * 8
    data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    args = transformers.TrainingArguments(
        folder, max_steps=60, save_steps=30, logging_steps=1, weight_decay=0.01, use_cpu=True
    )
    if variant == "muon":
        optimizers = adlr.AdLRMuon(model), None
        trainer = transformers.Trainer(model, args, train_dataset=data, optimizers=optimizers)
        log_applied_rate(trainer)
    else:
        given = {"Trainer": transformers.Trainer, "model": model, "args": args, "data": data}
        trainer = run_recipe("Transformers", adlr=adlr, **given)["trainer"]
    reported = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    trainer.callback_handler.callbacks.insert(1, Reporter())  # where TensorBoard's stands
    trainer.train(checkpoint)
    assert reported[-2].items() <= trainer.state.log_history[-2].items()
    return model, reported[:-1]


@pytest.mark.parametrize("variant", ["full", "lora", "muon"])
def test_transformers(tmp_path, variant, applied):
    model, logs = fit_transformers(tmp_path, variant)
    assert logs[-1]["loss"] < 0.9 * logs[0]["loss"]
    assert [log["learning_rate"] for log in logs] == applied
    resumed, _ = fit_transformers(tmp_path / "again", variant, tmp_path / "checkpoint-30")
    assert flat(resumed).equal(flat(model))


def test_the_warm_up_and_decay_of_transformers(drift_kind):
    model, optimizer = setup(drift_kind)
    train(model, optimizer, 800, transformers.get_linear_schedule_with_warmup(optimizer, 80, 800))
    assert held_out(model) < 1.1 * held_out(trained(drift_kind, 800, total_steps=800)[0])


def fit_accelerate(steps, save=None, load=None):
    logged = []

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step):
            logged.append(values["lr"])

    accelerator = Accelerator(cpu=True, log_with=Tracker())
    accelerator.init_trackers("test")
    names = run_recipe("accelerate", adlr=adlr, accelerator=accelerator, model=network(), steps=200)
    model, optimizer = names["model"], names["optimizer"]
    if load:
        accelerator.load_state(load)
    for step in steps:
        optimizer.zero_grad()
        accelerator.backward(loss_on(model, *batch(step)))
        optimizer.step()
        names["log_rate"](step)
    if save:
        accelerator.save_state(save)
    return model, logged


def test_accelerate(tmp_path, applied):
    _, first = fit_accelerate(range(100), save=tmp_path)
    model, second = fit_accelerate(range(100, 200), load=tmp_path)
    assert first + second == applied
    assert flat(model).equal(flat(trained("adamw", 200, total_steps=200)[0]))
