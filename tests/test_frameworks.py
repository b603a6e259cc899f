"""The recipes of docs/frameworks.md: each trains, logs the applied rate, and resumes exactly."""

import pkgutil
from types import SimpleNamespace

import lightning
import pytest
import tokenizers
import torch
import transformers
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from datasets import Dataset
from harness import KINDS, batch, flat, held_out, loss_on, network, setup, train, trained
from lightning.pytorch.loggers import CSVLogger
from peft import LoraConfig, get_peft_model
from snippets import run_recipe
from torch.optim.optimizer import register_optimizer_step_post_hook

import adlr
from adlr.integrations.lightning import KeepBest
from adlr.integrations.transformers import keep_best, log_applied_rate
from adlr.notices import Notice

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def applied():
    rates = []

    def note(optimizer, *_):
        if type(optimizer).__module__.startswith("adlr"):  # and not the one that it wraps
            rates.append(adlr.current_lr(optimizer))

    with register_optimizer_step_post_hook(note):
        yield rates


def fit_lightning(folder, checkpoint=None, kind=None):
    logged = []

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step):
            logged.append(metrics["adlr/lr"])

    settings = {"logger": Logger(folder), "log_every_n_steps": 1, "max_epochs": 2}
    settings |= {"enable_progress_bar": False, "accelerator": "cpu"}
    names = run_recipe("Lightning", adlr=adlr, lightning=lightning, settings=settings)

    class Module(lightning.LightningModule):
        def configure_optimizers(self):
            recipe = names["configure_optimizers"]
            return KINDS[kind](self.parameters(), total_steps=200) if kind else recipe(self)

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


@pytest.mark.parametrize("kind", [None, "muon", "wrapped"])
def test_lightning(tmp_path, kind, applied):
    model, logged = fit_lightning(tmp_path, kind=kind)
    assert held_out(model) < 0.2
    assert logged == pytest.approx(applied)
    assert flat(model).equal(flat(trained(kind or "adamw", 200, total_steps=200)[0]))
    resumed, logged_again = fit_lightning(tmp_path / "again", tmp_path / "0.ckpt", kind)
    assert logged_again == logged[100:]
    assert flat(resumed).equal(flat(model))


class Overfitting(lightning.LightningModule):
    """Twelve examples, and one check in each epoch of 20 steps."""

    def __init__(self):
        super().__init__()
        self.net, self.losses = network(), []

    def training_step(self, data, index):
        return loss_on(self.net, *batch(0, 12))

    def validation_step(self, data, index):
        self.losses += [] if self.trainer.sanity_checking else [held_out(self.net)]
        self.log("val_loss", held_out(self.net))

    def configure_optimizers(self):
        return adlr.auto(self, total_steps=self.trainer.estimated_stepping_batches)


def fit_overfitting(folder, checkpoint=None, monitor="val_loss"):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{epoch}", "val_loss", save_top_k=-1
    )
    settings = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=[saver, KeepBest(monitor)], max_epochs=8, **settings)
    loaders = (torch.utils.data.DataLoader(range(count)) for count in (20, 1))
    trainer.fit(module := Overfitting(), *loaders, ckpt_path=checkpoint)
    return module, saver.best_model_path


def test_lightning_ends_on_the_best_weights_and_saves_those_that_it_scored(tmp_path):
    module, best_path = fit_overfitting(tmp_path)
    model, optimizer = setup("adamw", total_steps=160, average=True)
    for expected in module.losses:
        for _ in range(20):
            optimizer.zero_grad()
            loss_on(model, *batch(0, 12)).backward()
            optimizer.step()
        assert adlr.validate(optimizer, model, lambda: held_out(model)) == expected
    assert held_out(module.net) == min(module.losses) < module.losses[-1]
    assert flat(Overfitting.load_from_checkpoint(best_path)).equal(flat(module))
    resumed, _ = fit_overfitting(tmp_path / "again", tmp_path / "epoch=3.ckpt")
    assert resumed.losses == module.losses[4:]
    assert flat(resumed).equal(flat(module))


def test_lightning_ends_on_the_best_weights_of_a_run_that_was_finished(tmp_path):
    module, _ = fit_overfitting(tmp_path)
    assert flat(fit_overfitting(tmp_path, tmp_path / "epoch=7.ckpt")[0]).equal(flat(module))


def test_lightning_names_a_score_that_is_not_logged(tmp_path):
    with pytest.raises(ValueError, match=r"monitors 'loss', not among \['val_loss'\]"):
        fit_overfitting(tmp_path, monitor="loss")


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_embd=32, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


COUNTING = [(torch.arange(10) + start) % 20 for start in range(20)] * 8
GIVEN = {
    "auto": adlr.auto,
    "wrapped": lambda model: adlr.Adaptive(torch.optim.NAdam(model.parameters())),
}


def fit_transformers(folder, variant, checkpoint=None, **settings):
    model = gpt2()
    if variant.endswith("lora"):
        model = get_peft_model(
            model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in COUNTING]
    args = transformers.TrainingArguments(
        folder,
        max_steps=60,
        save_steps=30,
        logging_steps=1,
        weight_decay=0.01,
        use_cpu=True,
        **settings,
    )
    if build := GIVEN.get(variant.removesuffix(" lora")):
        optimizers = build(model), None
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


@pytest.mark.parametrize(
    "variant", ["full", "lora", "auto", "auto lora", "wrapped", "wrapped lora"]
)
def test_transformers(tmp_path, variant, applied):
    model, logs = fit_transformers(tmp_path, variant)
    assert logs[-1]["loss"] < (0.95 if " lora" in variant else 0.9) * logs[0]["loss"]
    assert [log["learning_rate"] for log in logs] == applied
    resumed, _ = fit_transformers(tmp_path / "again", variant, tmp_path / "checkpoint-30")
    assert flat(resumed).equal(flat(model))


def test_transformers_shows_the_frozen_blocks_that_rule_out_a_repeated_one(tmp_path):
    def last_weights(optimizer_for):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 1_024, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=20, num_hidden_layers=2, **sizes)
        model = transformers.BertForMaskedLM(config).requires_grad_(False)
        model.bert.encoder.layer[-1].requires_grad_()
        data = [{"input_ids": tokens, "labels": tokens} for tokens in COUNTING]
        args = transformers.TrainingArguments(tmp_path, max_steps=3, use_cpu=True)
        trainer = transformers.Trainer(model, args, train_dataset=data, **optimizer_for(model))
        log_applied_rate(trainer)
        trainer.train()
        return flat(model)

    trained = {"pretrained": True}
    built = last_weights(lambda _: {"optimizer_cls_and_kwargs": (adlr.AdLRAdamW, trained)})
    whole = last_weights(lambda model: {"optimizers": (adlr.auto(model, **trained), None)})
    torch.testing.assert_close(built, whole, rtol=0, atol=1e-7)


def fit_and_evaluate(folder, variant, checkpoint=None, **settings):
    """It learns to count up, and is scored on counting that turns back."""
    model, rows = gpt2(), (COUNTING, [torch.cat([row[:5], row[:5].flip(0)]) for row in COUNTING])
    data, held = ([{"input_ids": row, "labels": row} for row in some] for some in rows)
    settings |= {"max_steps": 60, "save_steps": 30, "eval_strategy": "steps", "eval_steps": 10}
    args = transformers.TrainingArguments(folder, use_cpu=True, **settings)
    if build := GIVEN.get(variant):
        ours = {"optimizers": (build(model), None)}
    else:
        ours = {"optimizer_cls_and_kwargs": (adlr.AdLRAdamW, {})}
    trainer = transformers.Trainer(model, args, train_dataset=data, eval_dataset=held[:20], **ours)
    run_recipe("Keeping the best weights", trainer=trainer)
    trainer.train(checkpoint)
    return trainer, [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]


@pytest.mark.parametrize("variant", ["full", "auto", "wrapped"])
def test_transformers_ends_on_the_best_weights(tmp_path, variant):
    trainer, losses = fit_and_evaluate(tmp_path, variant)
    assert trainer.evaluate()["eval_loss"] == min(losses) < losses[-1]
    resumed, again = fit_and_evaluate(tmp_path / "again", variant, tmp_path / "checkpoint-30")
    assert again == losses
    assert flat(resumed.model).equal(flat(trainer.model))


def test_transformers_goes_by_the_metric_for_the_best_model(tmp_path):
    settings = {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer, losses = fit_and_evaluate(tmp_path, "full", load_best_model_at_end=True, **settings)
    assert trainer.evaluate()["eval_loss"] == max(losses)


def test_a_second_training_is_not_held_to_the_best_of_the_first(tmp_path):
    trainer, first = fit_and_evaluate(tmp_path, "full")
    trainer.eval_dataset = [{"input_ids": row.flip(0), "labels": row.flip(0)} for row in COUNTING]
    trainer.train()
    second = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    assert trainer.evaluate()["eval_loss"] == min(second) > min(first)


def test_transformers_needs_evaluations_to_keep_the_best(tmp_path):
    trainer = transformers.Trainer(gpt2(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(ValueError, match="set eval_strategy"):
        keep_best(trainer)


@pytest.mark.parametrize("variant", ["full", "auto"])
def test_the_trainers_min_lr_is_a_share_of_its_learning_rate(tmp_path, variant):
    settings = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 2e-6}}
    with pytest.warns(UserWarning, match="lr=2e-05 is not the learning rate"):
        logs = fit_transformers(tmp_path, variant, learning_rate=2e-5, **settings)[1]
    share = {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    expected = fit_transformers(tmp_path, variant, **settings | share)[1]
    assert logs[-1]["learning_rate"] == pytest.approx(expected[-1]["learning_rate"], rel=1e-3)


def test_the_trainers_default_rate_is_not_warned_of(tmp_path, recwarn):
    fit_transformers(tmp_path, "full")
    assert Notice not in [warning.category for warning in recwarn]


def test_the_trainers_constant_schedule_is_no_end(tmp_path):
    with pytest.warns(UserWarning, match="no end"):
        fit_transformers(tmp_path, "full", lr_scheduler_type="constant")


def save_tokenizer(folder):
    words = {word: index for index, word in enumerate(["[PAD]", *"abcdefghijklmnopqrs"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "eos_token": "s"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )


def logs_of(trainer):
    trainer.train()
    return trainer.state.log_history[:-1]


def test_trl(tmp_path, applied):
    from trl import SFTConfig, SFTTrainer

    gpt2().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    args = SFTConfig(tmp_path, max_steps=40, logging_steps=1, use_cpu=True, bf16=False)
    data = Dataset.from_dict({"input_ids": [tokens.tolist() for tokens in COUNTING]})
    given = {"SFTTrainer": SFTTrainer, "model": str(tmp_path), "args": args, "data": data}
    logs = logs_of(run_recipe("TRL", adlr=adlr, **given)["trainer"])
    assert logs[-1]["loss"] < 0.9 * logs[0]["loss"]
    assert [log["learning_rate"] for log in logs] == applied


def test_sentence_transformers(tmp_path, applied):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    model = st.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    loss = SoftmaxLoss(model, 32, 2)
    data = Dataset.from_dict({"x": ["a b", "c d"] * 8, "y": ["e"] * 16, "label": [0, 1] * 8})
    args = st.SentenceTransformerTrainingArguments(
        str(tmp_path), max_steps=40, logging_steps=1, use_cpu=True, save_strategy="no"
    )
    given = {"model": model, "args": args, "data": data, "loss": loss}
    given["SentenceTransformerTrainer"], head = st.SentenceTransformerTrainer, flat(loss.classifier)
    logs = logs_of(run_recipe("sentence-transformers", adlr=adlr, **given)["trainer"])
    assert logs[-1]["loss"] < 0.9 * logs[0]["loss"]
    assert [log["learning_rate"] for log in logs] == applied
    assert not flat(loss.classifier).equal(head)


def test_the_call_that_sd_scripts_makes():
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 5e-5}, {"params": model[2:].parameters()}]
    optimizer = pkgutil.resolve_name("adlr.AdLRAdamW")(groups, lr=1e-4)
    train(model, optimizer, 300, transformers.get_scheduler("cosine", optimizer, 0, 300))
    assert held_out(model) < 0.2


def test_the_warm_up_and_decay_of_transformers(drift_kind):
    model, optimizer = setup(drift_kind)
    train(model, optimizer, 800, transformers.get_linear_schedule_with_warmup(optimizer, 80, 800))
    assert held_out(model) < 1.1 * held_out(trained(drift_kind, 800, total_steps=800)[0])


def fit_accelerate(kind, steps, save=None, load=None):
    logged = []

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step):
            logged.append(values["lr"])

    accelerator = Accelerator(cpu=True, log_with=Tracker())
    accelerator.init_trackers("test")
    ours = SimpleNamespace(AdLRAdamW=KINDS[kind], diagnostics=adlr.diagnostics)
    names = run_recipe("accelerate", adlr=ours, accelerator=accelerator, model=network(), steps=200)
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


@pytest.mark.parametrize("kind", ["adamw", "muon", "wrapped"])
def test_accelerate(tmp_path, kind, applied):
    _, first = fit_accelerate(kind, range(100), save=tmp_path)
    model, second = fit_accelerate(kind, range(100, 200), load=tmp_path)
    assert first + second == applied
    assert flat(model).equal(flat(trained(kind, 200, total_steps=200)[0]))
