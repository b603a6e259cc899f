"""timm's optimizer factory, layer decay and schedulers."""

import pytest
import timm
import torch
from harness import flat, through_file
from snippets import run_recipe
from timm.scheduler import CosineLRScheduler

import adlr

STEPS = 200  # the shortest run that docs/quality.md covers


def build(name):
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_classes": 4}
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    optimizer = run_recipe("timm", timm=timm, model=model)["optimizer"]
    if name != "adlradamw":
        optimizer = timm.optim.create_optimizer_v2(model, name, layer_decay=0.8)
    return model, optimizer, CosineLRScheduler(optimizer, STEPS, warmup_t=8, warmup_lr_init=1e-5)


def fit(model, optimizer, scheduler, steps):
    random = torch.Generator().manual_seed(0)
    x, y = torch.randn(16, 3, 8, 8, generator=random), torch.arange(16) % 4
    log = []
    for step in steps:
        scheduler.step(step)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        before = flat(model)
        optimizer.step()
        log.append((loss.item(), adlr.current_lr(optimizer), flat(model).dist(before).item()))
    return zip(*log, strict=True)


@pytest.mark.parametrize("name", ["adlr", "adlradamw", "adlrmuon"])
def test_the_factory_and_the_cosine_schedule(name):
    model, optimizer, scheduler = build(name)
    assert type(optimizer).__name__.lower() == name
    losses, rates, lengths = fit(model, optimizer, scheduler, range(STEPS // 2))
    saved = through_file([model.state_dict(), optimizer.state_dict()])
    last_losses, last_rates, _ = fit(model, optimizer, scheduler, range(STEPS // 2, STEPS))
    assert last_losses[-1] < 0.5 * losses[0]
    # SGD's rate is in units of the gradient, which is tiny at first, so its warm-up shows in steps.
    warming = lengths if name == "adlr" else rates
    assert warming[0] < 0.01 * max(warming)
    assert last_rates[-1] < 0.01 * max(rates)

    resumed, optimizer, scheduler = build(name)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    fit(resumed, optimizer, scheduler, range(STEPS // 2, STEPS))
    assert flat(resumed).equal(flat(model))


def test_muon_leaves_out_the_tokens_patches_and_head():
    model = build("adlradamw")[0]
    hidden = set(adlr.AdLRMuon(model).param_groups[0]["params"])
    assert hidden == {weight for weight in model.blocks.parameters() if weight.ndim == 2}
