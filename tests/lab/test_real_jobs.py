"""Tasks as people write them: loaders, Transformers' models, and losses and scores of their own."""

import csv
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers
from commandline import adlr, numbers, results, stopped
from PIL import Image
from snippets import examples
from torch import nn

HEAD = """
import random, torch, transformers
from torch import nn
from torch.utils.data import DataLoader
from adlr.lab.task import Task

x = torch.randn(60, 3)
y, tokens = (x[:, 0] > 0).long(), (torch.arange(6) + torch.randint(9, (60, 1))) % 9
sizes = dict(vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=1)
"""
BERT = "transformers.BertConfig(intermediate_size=16, **sizes)"


def trained(body, flags="--steps 60 --batch-size 20"):
    Path("task.py").write_text(f"{HEAD}\n{body}\n")
    output = adlr(f"train --task task.py:f --out o {flags}")
    return results("o")["o"], output


def rebuilt():
    """The task's own names, and its model with the weights that were saved."""
    torch.manual_seed(0)
    exec(Path("task.py").read_text(), names := {})
    model = names["f"]().model()
    model.load_state_dict(safetensors.torch.load_file("o/model.safetensors"))
    return names, model.eval()


@pytest.mark.parametrize(
    "data",
    [
        "(tokens, labels)",
        "({'input_ids': tokens, 'attention_mask': tokens > -1}, labels)",
        "{'input_ids': tokens, 'labels': labels}",
        "[{'input_ids': t, 'label': n} for t, n in zip(tokens.tolist(), labels.tolist())]",
    ],
)
def test_a_transformers_classifier_needs_no_wrapper_and_no_loss(data):
    model = f"lambda: transformers.BertForSequenceClassification({BERT})"
    result, _ = trained(f"labels = tokens[:, 0] % 2\nf = lambda: Task({model}, *[{data}] * 2)")
    names, model = rebuilt()
    outputs = model(names["tokens"], labels=names["labels"])
    assert result["test_loss"] == pytest.approx(outputs.loss.item(), rel=1e-4)
    assert result["test_accuracy"] == outputs.logits.argmax(1).eq(names["labels"]).sum().item() / 60


@pytest.mark.parametrize(
    "model",
    [
        "LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **sizes))",
        f"BertForMaskedLM({BERT})",
    ],
    ids=["shifts its labels", "does not"],
)
def test_a_language_models_accuracy_is_that_of_its_own_targets(model):
    data = "{'input_ids': tokens, 'labels': tokens}"
    result, _ = trained(f"f = lambda: Task(lambda: transformers.{model}, {data}, {data})")
    assert result["test_accuracy"] == 1


ORDINARY = {
    "as many tokens as classes": """
loss = lambda logits, labels: nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
f = lambda: Task(lambda: nn.Embedding(6, 6), *[(tokens % 6, tokens % 6)] * 2, loss)""",
    "a batch that is all padding": """
labels = torch.cat([y[:20], y[:1] * 0 - 100])
f = lambda: Task(lambda: nn.Linear(3, 2), (x, y), (x[:21], labels))""",
    "a dictionary in and out, with more columns": """
class Net(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x)}
rows = [{"id": f"row {i}", "x": x[i], "label": y[i].int()} for i in range(60)]
f = lambda: Task(lambda: Net(3, 2), rows, rows)""",
    "a loader of a stream": """
class Rows(torch.utils.data.IterableDataset):
    __iter__ = lambda self: zip(x, y)
f = lambda: Task(lambda: nn.Linear(3, 2), DataLoader(Rows(), 20), Rows())""",
    "metrics that read twice, or have no value": """
def metrics(model, batches):
    right = sum(model(x).argmax(1).eq(y).sum() for x, y in batches)
    return {"accuracy": right / sum(len(y) for _, y in batches), "precision": float("nan")}
f = lambda: Task(lambda: nn.Linear(3, 2), (x, y), (x, y), metrics=metrics)""",
}


@pytest.mark.parametrize("job", ORDINARY)
def test_an_ordinary_job_learns(job):
    size = "" if "stream" in job else "--batch-size 20"
    result, output = trained(ORDINARY[job], f"--steps 60 --optimizer adam --lr 0.1 {size}")
    assert result["test_accuracy"] > 0.9
    assert "dead" not in output


def test_a_run_that_overfits_is_not_dead():
    model = "lambda: nn.Sequential(nn.Linear(3, 99), nn.ReLU(), nn.Linear(99, 2))"
    noisy = "(x, y ^ (torch.arange(60) % 5 == 0))"
    body = f"f = lambda: Task({model}, {noisy}, (x, y), None, (-x, 1 - y), minimize='loss')"
    result, output = trained(body, "--steps 600 --tests 100 --optimizer adam --lr 0.05")
    assert result["validation_loss"] > result["untrained"]
    assert "dead" not in output


def test_a_model_that_only_happens_to_take_labels_gets_none():
    body = """
class Net(nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x) if labels is None else 9.0 * nn.functional.one_hot(labels, 2)
f = lambda: Task(lambda: Net(3, 2), (x, y), (x, 1 - y))"""
    result, output = trained(body)
    assert result["test_accuracy"] < 0.2
    assert "This run is dead" in output


def test_a_loss_of_the_model_and_the_batch_with_a_metric_that_decides():
    body = """
def loss(model, batch):
    return (model(batch + 0.1 * torch.randn_like(batch)) - batch).square().mean()
def metrics(model, batches):
    return {"worst": max((model(batch) - batch).abs().max() for batch in batches)}
model = lambda: nn.Linear(3, 3)
f = lambda: Task(model, x, x[:25] / 2, batch_loss=loss, metrics=metrics, minimize="worst")"""
    result, output = trained(body, "--steps 200 --batch-size 10")
    names, model = rebuilt()
    worst = (model(names["x"][:25] / 2) - names["x"][:25] / 2).abs().max().item()
    assert result["curves"]["test_worst"]["values"][-1] == pytest.approx(worst)
    assert f"Test worst {worst:.3f}"[:-1] in output
    assert "dead" not in output
    adlr("train --task task.py:f --steps 200 --batch-size 10 --tests 1 --out once")
    assert results("once")["once"]["test_loss"] == result["test_loss"]  # scoring draws apart


def test_each_part_of_a_game_follows_its_own_loss():
    body = """
model = lambda: nn.ModuleDict({"up": nn.Linear(1, 1), "down": nn.Linear(1, 1)})
gap = lambda model, target: sum((part.bias - target).square().sum() for part in model.values())
losses = {"up": lambda model, _: gap(model, 3), "down": lambda model, _: gap(model, -3)}
f = lambda: Task(model, x, x, batch_loss=losses)"""
    trained(body, "--steps 40 --optimizer sgd,momentum=0 --lr 0.25")
    model = rebuilt()[1]
    assert [model.up.bias.item(), model.down.bias.item()] == pytest.approx([3, -3])


def test_clipping_bounds_each_step():
    body = "model = lambda: nn.Linear(3, 2, False).apply(lambda net: net.weight.data.zero_())"
    trained(
        f"{body}\nf = lambda: Task(model, (x, y), (x, y), clip=0.01)",
        "--steps 1 --optimizer sgd --lr 2",
    )
    assert rebuilt()[1].weight.norm().item() == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize(
    "optimizer", ["schedule-free --lr 0.5", "adlr-adamw,average=true,min_lr=0.1"]
)
def test_averaged_weights_get_batch_norms_statistics_of_their_own(optimizer):
    model = "lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))"
    result, _ = trained(
        f"f = lambda: Task({model}, (x, y), (x, y))", f"--steps 20 --optimizer {optimizer}"
    )
    names, model = rebuilt()
    hidden = model[0](names["x"])
    torch.testing.assert_close(model[1].running_mean, hidden.mean(0))
    torch.testing.assert_close(model[1].running_var, hidden.var(0))
    loss = nn.functional.cross_entropy(model(names["x"]), names["y"])
    assert result["test_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adlr-auto", "torch.optim.RMSprop:drift"])
def test_with_validation_data_the_best_weights_are_saved(optimizer):
    model = "lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))"
    splits = "(x, y), (x, 1 - y), validation=(x, 1 - y), minimize='loss'"
    result, _ = trained(
        f"f = lambda: Task({model}, {splits})", f"--steps 40 --optimizer {optimizer}"
    )
    names, model = rebuilt()
    loss = nn.functional.cross_entropy(model(names["x"]), 1 - names["y"]).item()
    assert loss == pytest.approx(min(result["curves"]["validation_loss"]["values"]), rel=1e-4)
    assert loss < result["validation_loss"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_augments_resumes_with_the_same_numbers(workers, monkeypatch):
    body = f"""
class Jittered:
    def __len__(self):
        return 60
    def __getitem__(self, row):
        return x[row] + random.random() * torch.randn(3), y[row]
model = lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 2))
f = lambda: Task(model, DataLoader(Jittered(), 16, True, num_workers={workers}), (x, y))"""
    assert trained(body, "--steps 12")[0]["settings"]["batch_size"] == 16
    stopped(monkeypatch, after=7)
    adlr("train --task task.py:f --steps 12 --checkpoint-every 0 --out cut/o", status=130)
    assert "starts again" not in adlr("train --task task.py:f --steps 12 --out cut/o")
    assert numbers("cut") == numbers("o")


def example(heading):
    code = examples("docs/your-data.md", heading)[0]
    assert len(code.splitlines()) < 25
    Path("task.py").write_text(code)


def test_the_text_model_in_the_docs():
    example("A pretrained text model")
    words, name = (
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "so", "bad", "good"],
        "distilbert/distilbert-base-uncased",
    )
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(name)
    config = transformers.DistilBertConfig(
        vocab_size=9, dim=16, n_layers=1, n_heads=1, hidden_dim=16
    )
    transformers.DistilBertModel(config).save_pretrained(name)
    for path, lengths in (("train.csv", range(8)), ("test.csv", range(8, 10))):
        rows = [("so " * n + word, label) for n in lengths for label, word in enumerate(words[-2:])]
        with Path(path).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    flags = "--optimizer adamw --lr 1e-2 --steps 100 --batch-size 8"
    assert "Test accuracy 100.0%" in adlr(f"train --task task.py:reviews {flags}")


def test_the_backbone_in_the_docs(monkeypatch):
    example("A pretrained backbone on photos")
    Path("task.py").write_text(
        Path("task.py").read_text().replace("num_workers=2", "num_workers=0")
    )

    def small(name, pretrained, num_classes):
        assert timm.is_model_pretrained(name)
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))

    monkeypatch.setattr(timm, "create_model", small)
    for split, shades in (("train", (250, 240, 230)), ("test", (220, 210))):
        for label in (0, 2):
            Path(f"pets/{split}/{label}").mkdir(parents=True)
            for shade in shades:
                colour = tuple(shade * (channel == label) for channel in range(3))
                Image.new("RGB", (40, 30), colour).save(f"pets/{split}/{label}/{shade}.jpg")
    assert "Test accuracy 100.0%" in adlr("train --task task.py:pets --steps 30")
