"""`Adaptive` around other people's optimizers."""

from functools import partial

import bitsandbytes
import pytest
import pytorch_optimizer
import torch
from harness import backward, flat, held_out, network, through_file, train, trained, wrapping
from lion_pytorch import Lion
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torchao.optim import AdamW8bit

import adlr

INNER = {
    "RMSprop": optim.RMSprop,
    "Adagrad": optim.Adagrad,
    "Adadelta": optim.Adadelta,
    "Adafactor": optim.Adafactor,
    "RAdam": optim.RAdam,
    "Lion": Lion,
    "SOAP": pytorch_optimizer.SOAP,
    "AdEMAMix": pytorch_optimizer.AdEMAMix,
    "AdamW8bit": partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=32),
    "SGDW": partial(pytorch_optimizer.SGDW, momentum=0.9),
}


@pytest.mark.parametrize("name", INNER)
def test_it_trains_and_resumes_exactly(name):
    def build(seed):
        model = network(seed)
        return model, adlr.Adaptive(INNER[name](model.parameters()), total_steps=300)

    model, optimizer = build(0)
    train(model, optimizer, 280)
    saved = through_file([model.state_dict(), optimizer.state_dict()])
    resumed, again = build(1)
    resumed.load_state_dict(saved[0])
    again.load_state_dict(saved[1])
    assert train(model, optimizer, range(280, 300)) == train(resumed, again, range(280, 300))
    assert flat(resumed).equal(flat(model))
    assert held_out(model) < 0.25  # from 0.9


@pytest.mark.parametrize(
    ("kind", "inner"),
    [
        ("adamw", wrapping(optim.AdamW, betas=(0.85, 0.99), eps=1e-12)),
        ("sgd", wrapping(optim.SGD, momentum=0.9)),
    ],
)
def test_around_torchs_optimizer_it_is_the_class(kind, inner):
    model, options = network(dtype=torch.float64), {"total_steps": 80, "weight_decay": 0.01}
    train(model, inner(model.parameters(), **options), 80)
    torch.testing.assert_close(flat(model), flat(trained(kind, 80, torch.float64, **options)[0]))


class Scaled(optim.Adamax):
    """An optimizer whose rate is in other units."""

    def __init__(self, params, unit):
        super().__init__(params)
        self.unit = unit

    def step(self):
        self.param_groups[0]["lr"] *= self.unit
        super().step()


@pytest.mark.parametrize("unit", [1e-4, 30])
def test_the_unit_of_the_rate_does_not_matter(unit):
    def run(unit):
        model = network()
        rates = train(model, adlr.Adaptive(Scaled(model.parameters(), unit), total_steps=200), 200)
        return unit * max(rates), held_out(model)

    assert run(unit) == pytest.approx(run(1), rel=0.15)


@pytest.mark.parametrize("name", INNER)
def test_no_step_goes_far_past_the_ceiling_of_trained_weights(name):
    torch.manual_seed(0)
    weight = nn.Parameter(0.02 * torch.randn(64, 64))
    reference = adlr.AdLRAdamW([weight], pretrained=True)
    weight.grad = torch.randn(64, 64)
    reference.step()
    optimizer = adlr.Adaptive(INNER[name]([weight]), pretrained=True, total_steps=60)
    for _ in range(60):
        before, weight.grad = weight.detach().clone(), 1e-3 * torch.randn(64, 64)
        optimizer.step()
        assert (weight - before).square().mean().sqrt() < adlr.diagnostics(reference)["ceiling"]


@pytest.mark.parametrize("inner", [optim.RMSprop, optim.Adafactor])
def test_steps_that_cancel_are_not_taken_for_short_ones(inner):
    def ceiling(sign):
        torch.manual_seed(0)
        weight, base = nn.Parameter(0.02 * torch.randn(32, 32)), torch.randn(32, 32)
        optimizer = adlr.Adaptive(inner([weight]), pretrained=True, total_steps=1_600)
        for step in range(400):
            weight.grad = base * sign(step)
            optimizer.step()
        return adlr.diagnostics(optimizer)["ceiling"]

    on_noise = ceiling(lambda _: torch.randn(32, 32).sign())
    assert ceiling(lambda step: (-1) ** step) == pytest.approx(on_noise, rel=0.25)


def test_dead_units_do_not_raise_the_rate():
    def ceiling(alive):
        torch.manual_seed(0)
        weight = nn.Parameter(0.02 * torch.randn(64, 64))
        optimizer = adlr.Adaptive(optim.NAdam([weight]), pretrained=True, total_steps=1_600)
        for step in range(400):
            weight.grad = torch.randn(64, 64)
            weight.grad[alive if step > 100 else 64 :] = 0
            optimizer.step()
        return adlr.diagnostics(optimizer)["ceiling"]

    assert ceiling(alive=8) == pytest.approx(ceiling(alive=64), rel=0.15)


def test_a_vocabulary_of_large_weights_does_not_hold_the_others_still():
    def moved(scale):
        torch.manual_seed(0)
        weights = [nn.Parameter(0.02 * torch.randn(64, 64)) for _ in range(3)]
        weights.append(nn.Parameter(scale * torch.randn(20_001, 2)))
        before = weights[0].detach().clone()
        optimizer = adlr.Adaptive(optim.Adafactor(weights), pretrained=True, total_steps=40)
        for _ in range(40):
            for weight in weights:
                weight.grad = 1e-3 * torch.randn_like(weight)
            optimizer.step()
        return (weights[0] - before).std().item()

    assert moved(20) == pytest.approx(moved(0.02), rel=0.1)


def test_lions_long_memory_lowers_its_rate():
    def rate(betas):
        model = network()
        return train(model, adlr.Adaptive(Lion(model.parameters(), betas=betas)), 1)[0]

    assert rate((0.9, 0.99)) == pytest.approx(rate((0.9, 0.9)) / 10 ** (1 / 3))


def test_the_slow_average_of_ademamix_lowers_its_rate():
    def rate(alpha):
        model = network()
        inner = pytorch_optimizer.AdEMAMix(model.parameters(), alpha=alpha)
        return train(model, adlr.Adaptive(inner), 1)[0]

    assert rate(7.0) == pytest.approx(rate(0.0) / 2)


def test_weight_decay_does_not_erase_weights_whose_rate_is_in_small_units():
    model = network()
    inner = Scaled(model.parameters(), 1e-4)
    inner.param_groups[0]["weight_decay"] = 0.1
    rates = train(model, adlr.Adaptive(inner, total_steps=100), 100)
    assert max(rates) * 0.1 == pytest.approx(1 / 25)


@pytest.mark.parametrize("event", ["pruning", "hold"])
def test_a_move_that_is_not_one_of_its_steps_does_not_lower_the_rate_for_long(event):
    def last_rate(disturbed):
        torch.manual_seed(0)
        weight = nn.Parameter(0.02 * torch.randn(32, 32))
        optimizer = adlr.Adaptive(optim.NAdam([weight]), pretrained=True, total_steps=1_600)
        for step in range(400):
            if disturbed and event == "pruning" and step == 150:
                weight.data[::2] *= -30
            if disturbed and event == "hold":
                adlr.set_adapting(optimizer, not 150 <= step < 370)
            weight.grad = torch.randn(32, 32)
            optimizer.step()
        return adlr.diagnostics(optimizer)["ceiling"]

    assert last_rate(disturbed=True) == pytest.approx(last_rate(disturbed=False), rel=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_modes_of_schedule_free_are_passed_on(dtype):
    model = network(dtype=dtype)
    optimizer = adlr.Adaptive(AdamWScheduleFree(model.parameters()))
    optimizer.train()
    train(model, optimizer, 100)
    before = flat(model)
    optimizer.eval()
    assert not flat(model).equal(before)
    optimizer.train()
    torch.testing.assert_close(flat(model), before)


def test_state_that_belongs_to_no_parameter_is_saved_and_loaded():
    model = network()
    optimizer, again = (adlr.Adaptive(pytorch_optimizer.MADGRAD(model.parameters())) for _ in "ab")
    train(model, optimizer, 5)
    again.load_state_dict(through_file(optimizer.state_dict()))
    assert again.state["k"] == 5


def test_the_state_of_a_transposed_weight_is_refused():
    weights = [torch.randn(8, 32), torch.randn(32, 8)]
    first, second = (adlr.Adaptive(optim.AdamW([weight], fused=True)) for weight in weights)
    weights[0].grad = torch.ones(8, 32)
    first.step()
    with pytest.raises(ValueError, match="another model"):
        second.load_state_dict(first.state_dict())


def test_a_bound_that_binds_does_not_mislead_it_afterwards():
    model = network()
    bounded = adlr.Adaptive(optim.Adamax(model.parameters()), max_lr=1e-5)
    train(model, bounded, 100)
    assert adlr.diagnostics(bounded)["lr"] == 1e-5
    free = adlr.Adaptive(optim.Adamax(model.parameters()), max_lr=1.0)
    free.load_state_dict(bounded.state_dict())
    assert max(train(model, free, range(100, 110))) < 0.05


def test_a_body_and_a_head_in_one_group_have_their_own_rates_and_one_count_of_steps():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 4))
    for layer in model[:2]:
        layer.weight.data = torch.randn(128, 4) @ torch.randn(4, 128) / 50
    inner, before = pytorch_optimizer.AdEMAMix(model.parameters()), flat(model[0])
    optimizer = adlr.Adaptive(inner)
    for _ in range(30):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    assert "as fresh (1 tensor)" in str(optimizer)
    assert "as trained (5 tensors)" in str(optimizer)
    assert inner.param_groups[0]["step"] == 30
    assert not flat(model[0]).equal(before)


@pytest.mark.parametrize("inner", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_sparse_gradients(inner):
    def run(sparse):
        torch.manual_seed(0)
        table = nn.Embedding(30, 4, sparse=sparse).double()
        optimizer = adlr.Adaptive(inner(table.parameters()), total_steps=150)
        for _ in range(150):
            optimizer.zero_grad()
            (table(torch.randint(30, (40,))) - 1).square().mean().backward()
            optimizer.step()
        return table.weight

    weight = run(sparse=True)
    assert (weight - 1).abs().mean() < 0.3  # from 1.2
    if inner is not optim.SparseAdam:
        torch.testing.assert_close(weight, run(sparse=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_low_bit_optimizer_keeps_its_state_and_its_tensor_lr(dtype):
    torch.manual_seed(0)
    weight = nn.Parameter(0.1 * torch.randn(64, 64, dtype=dtype))
    optimizer = adlr.Adaptive(AdamW8bit([weight]), total_steps=100)
    with torch.compiler.set_stance("force_eager"):
        for _ in range(100):
            weight.grad = weight.detach() + 0.01 * torch.randn_like(weight)
            optimizer.step()
    assert weight.std() < 0.03
    assert type(optimizer.state[weight]["exp_avg"]) is not torch.Tensor
    assert optimizer.param_groups[0]["lr"].equal(torch.tensor(1e-3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bitsandbytes_gives_a_layer_its_own_settings(dtype):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(128, 128, bias=False, dtype=dtype) for _ in range(4))
    for layer in model[1:]:  # trained, so that they are stepped apart from the first
        layer.weight.data.copy_(torch.randn(128, 4) @ torch.randn(4, 128) / 50)
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(model[2], "weight", {"optim_bits": 32})
    optimizer = adlr.Adaptive(bitsandbytes.optim.AdamW8bit(model.parameters()))
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    manager.initialize()
    sizes = [optimizer.state[weight]["state1"].element_size() for weight in model.parameters()]
    assert sizes == [1, 1, 4, 1]


@pytest.mark.parametrize("name", ["Adagrad", "SOAP", "AdamW8bit"])
def test_bfloat16_weights_resume_exactly(name):
    model = network(dtype=torch.bfloat16)
    optimizer = adlr.Adaptive(INNER[name](model.parameters()))
    train(model, optimizer, 15)
    twin = network(dtype=torch.bfloat16)
    again = adlr.Adaptive(INNER[name](twin.parameters()))
    twin.load_state_dict(model.state_dict())
    again.load_state_dict(through_file(optimizer.state_dict()))
    assert train(model, optimizer, range(15, 20)) == train(twin, again, range(15, 20))


def test_a_scheduler_may_sit_on_the_inner_optimizer():
    def rates(on_inner):
        model = network()
        inner = optim.Adamax(model.parameters())
        early = on_inner and optim.lr_scheduler.CosineAnnealingLR(inner, 30)
        optimizer = adlr.Adaptive(inner)
        return train(
            model, optimizer, 30, early or optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
        )

    assert rates(on_inner=True) == rates(on_inner=False)


def test_the_groups_are_as_they_were_after_the_inner_optimizer_fails():
    model = network()
    optimizer = adlr.Adaptive(optim.SparseAdam(model.parameters(), lr=0.5))
    backward(model, 0)
    with pytest.raises(RuntimeError, match="dense"):
        optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert all("sample" in optimizer.state[weight] for weight in model.parameters())


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda params: optim.Adam, TypeError, "already built"),
        (optim.LBFGS, ValueError, "LBFGS evaluates the loss"),
        (optim.Rprop, ValueError, "only once"),
        (adlr.AdLRAdamW, ValueError, "has adlr's rule already"),
        (lambda params: optim.Optimizer(params, {}), ValueError, "has no lr"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        adlr.Adaptive(build(network().parameters()))
