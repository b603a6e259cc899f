"""What the weights are taken for, and the ceilings and the choice of class that follow."""

import re
from functools import partial

import pytest
import torch
import transformers
from harness import KINDS, setup, train, trained
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn

import adlr


def body(width=128, depth=4, learnt=False):
    """Training leaves a few strong directions in a matrix, as `learnt` does."""
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(depth)])
    for layer in model if learnt else []:
        layer.weight.data += 0.1 * torch.randn(width, 4) @ torch.randn(4, width) / width**0.5
    return model


def normalised(**options):
    return body(**options).append(nn.LayerNorm(128))


def convolutions(last):
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3), last)


def step(optimizer, count=1):
    for _ in range(count):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = torch.randn_like(weight) if weight.requires_grad else None
        optimizer.step()
    return optimizer


def told(optimizer):
    """The count of tensors and the rate, by what `explain` says that they were taken for."""
    found = re.findall(r"taken as (.+) \((\d+) tensors?\) move at (\S+):", adlr.explain(optimizer))
    return {part: (int(count), float(rate)) for part, count, rate in found}


def counts(model, **options):
    return {part: n for part, (n, _) in told(step(adlr.AdLRAdamW(model, **options))).items()}


def ceiling(model, **options):
    return adlr.diagnostics(step(adlr.AdLRAdamW(model, **options)))["ceiling"]


INITS = [
    nn.init.normal_,
    nn.init.xavier_uniform_,
    nn.init.orthogonal_,
    nn.init.trunc_normal_,
    nn.init.uniform_,
    nn.init.zeros_,
    nn.init.ones_,
    partial(nn.init.constant_, val=0.01),
]


@given(st.sampled_from(INITS), st.integers(2, 300), st.integers(2, 300), st.integers(0, 9))
def test_initial_weights_are_fresh(init, rows, columns, seed):
    torch.manual_seed(seed)
    assert counts([nn.Parameter(init(torch.empty(rows, columns)))]) == {"fresh": 1}


def test_a_network_that_has_learnt_is_trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for x in torch.randn(300, 64, 32):
        optimizer.zero_grad()
        (model(x) - x[:, :1] * x[:, 1:2]).square().mean().backward()
        optimizer.step()
    assert counts(model)["trained"] >= 5  # of 6


def test_a_new_head_on_a_trained_body_has_a_faster_rate(drift_kind):
    model = body(512, 8, learnt=True).append(nn.Linear(512, 10))
    parts = told(step(KINDS[drift_kind](model), 10))
    assert (parts["trained"][0], parts["fresh"][0]) == (17, 1)
    assert parts["fresh"][1] > 3 * parts["trained"][1]


@pytest.mark.parametrize("learnt", [False, True])
def test_a_table_of_two_rows_with_outliers_goes_with_the_body(learnt):
    model = body(learnt=learnt).append(nn.Embedding(2, 768))
    model[-1].weight.data.view(-1)[::100] = 20  # as BERT's token types have
    assert counts(model) == {"trained" if learnt else "fresh": 9}


@given(st.sampled_from(INITS), st.integers(3, 300), st.integers(0, 9))
def test_a_new_head_is_fresh_however_it_starts(init, classes, seed):
    model = body(learnt=True).append(nn.Linear(128, classes))
    torch.manual_seed(seed)
    init(model[-1].weight)
    assert counts(model) == {"trained": 9, "fresh": 1}


def test_weights_that_are_loaded_after_the_optimizer_is_built():
    model = body()
    optimizer = adlr.AdLRAdamW(model)
    for weight in model.parameters():  # a step on zeros, as distributed checkpoints take
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    model.load_state_dict(body(learnt=True).state_dict())
    assert told(step(optimizer)).keys() == {"trained"}


def test_pretrained_overrides_the_guess():
    assert counts(body(), pretrained=True) == {"trained": 8}
    assert counts(body(learnt=True), pretrained=False) == {"fresh": 8}
    with pytest.raises(ValueError, match="pretrained must be"):
        adlr.AdLRAdamW(body(), pretrained="no")


def with_lora():
    config = transformers.GPT2Config(vocab_size=20, n_embd=64, n_layer=2, n_head=2)
    lora = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(transformers.GPT2LMHeadModel(config), lora)


def test_lora_is_adapters():
    assert counts(with_lora()) == {"low-rank adapters": 4}


def test_the_ceiling_falls_with_width_and_depth():
    base = ceiling(body(learnt=True))
    assert ceiling(body(depth=16, learnt=True)) == pytest.approx(base / 2, rel=0.05)
    # Four times the width, and weights of half the size.
    assert ceiling(body(width=512, learnt=True)) == pytest.approx(base / 8, rel=0.05)


@pytest.mark.parametrize("learnt", [False, True])
def test_a_step_of_sgd_is_no_longer_in_a_larger_model(learnt):
    def longest_step(width):
        model = body(width, learnt=learnt)
        optimizer, size = adlr.AdLR(model), model[0].weight.abs().log().mean().exp().item()
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        gradient = sum(weight.numel() for weight in model.parameters()) ** 0.5
        return adlr.diagnostics(optimizer)["ceiling"] * gradient / (1 - 0.9) / size

    assert [longest_step(width) for width in (256, 1_024)] == pytest.approx([5, 5], rel=0.1)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_one_odd_tensor_does_not_set_the_ceiling(scale):
    model = body()
    table = nn.Embedding(20_000, 8)
    table.weight.data *= scale
    assert ceiling(nn.ModuleList([table, model])) == pytest.approx(ceiling(body()), rel=0.05)


def test_a_large_embedding_table_moves_by_its_own_size():
    parts = told(step(adlr.AdLRAdamW(nn.ModuleList([nn.Embedding(1_000, 32), body()])), 10))
    assert parts["fresh embedding tables"][0] == 1
    assert parts["fresh embedding tables"][1] > 10 * parts["fresh"][1]


def test_a_lower_lr_still_slows_a_table():
    def distance(lr):
        model, table = body(), nn.Embedding(1_000, 32)
        before = table.weight.detach().clone()
        step(adlr.AdLRAdamW([{"params": model.parameters()}, {"params": table.weight, "lr": lr}]))
        return (table.weight - before).norm().item()

    assert distance(1e-4) == pytest.approx(distance(1e-3) / 10, rel=0.01)


def test_a_small_table_or_one_with_no_other_layer_is_just_fresh():
    assert counts(nn.ModuleList([nn.Embedding(256, 32), body()])) == {"fresh": 9}
    assert counts(nn.ModuleList([nn.Embedding(1_000, 32), nn.Embedding(500, 32)])) == {"fresh": 2}


@pytest.mark.parametrize("how", ["added", "unfrozen"])
@pytest.mark.parametrize("held", [False, True])
def test_a_body_that_joins_late_begins_afresh(how, held):
    model, head = body(learnt=True).requires_grad_(False), nn.Linear(128, 10)
    optimizer = step(adlr.AdLRAdamW(head if how == "added" else nn.ModuleList([model, head])), 500)
    adlr.set_adapting(optimizer, not held)
    model.requires_grad_(True)
    if how == "added":
        optimizer.add_param_group({"params": model.parameters()})
    first, later = (told(step(optimizer, count))["trained"][1] for count in (1, 200))
    assert 0 < 50 * first < later <= 1.05 * ceiling(model)


def test_a_body_that_joins_late_anneals_from_its_own_full_rate():
    def rates(frozen_for):
        model, head = body(learnt=True).requires_grad_(not frozen_for), nn.Linear(128, 10)
        both = nn.ModuleList([model, head])
        optimizer = step(adlr.AdLRAdamW(both, total_steps=1_000), frozen_for)
        model.requires_grad_(True)
        return [told(step(optimizer, 10))["trained"][1] for _ in range(frozen_for, 1_000, 10)]

    early, late = rates(0), rates(700)
    assert 0.5 * max(early) < max(late) <= max(early)  # by then the run has decayed to 0.4
    assert late[-1] < 0.01 * max(late)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (normalised, adlr.AdLRMuon),
        (lambda: body(depth=9), adlr.AdLRMuon),
        (body, adlr.AdLRAdamW),
        (lambda: convolutions(nn.Linear(16, 10)), adlr.AdLRMuon),
        (lambda: convolutions(nn.Linear(16, 1)), adlr.AdLRAdamW),
        (lambda: convolutions(nn.ConvTranspose2d(16, 3, 4)), adlr.AdLRAdamW),
        (lambda: nn.Sequential(nn.LSTM(8, 32), nn.Linear(32, 3)), adlr.AdLRMuon),
        (lambda: normalised(learnt=True).append(nn.Linear(128, 3)), adlr.AdLRAdamW),
        (lambda: body(depth=8, learnt=True).requires_grad_(False) + body(), adlr.AdLRAdamW),
        (lambda: normalised().to("meta"), adlr.AdLRAdamW),
        (with_lora, adlr.AdLRAdamW),
    ],
    ids=[
        "fresh",
        "deep",
        "plain",
        "classifier",
        "critic",
        "generator",
        "recurrent",
        "trained",
        "frozen body",
        "not loaded",
        "lora",
    ],
)
def test_auto_chooses(build, expected):
    optimizer = adlr.auto(build(), total_steps=7, weight_decay=0.1)
    assert type(optimizer) is expected
    assert {group["weight_decay"] for group in optimizer.param_groups} == {0.1}
    assert optimizer.state_dict()["param_groups"][0]["adlr"]["total_steps"] == 7


def test_muons_ceiling_falls_with_depth_and_not_with_width():
    def relative_ceiling(width, depth):
        return adlr.diagnostics(step(adlr.AdLRMuon(body(width, depth))))["ceiling"] * width**0.5

    assert relative_ceiling(128, 24) == pytest.approx(relative_ceiling(32, 24), rel=0.05)
    assert relative_ceiling(32, 48) == pytest.approx(relative_ceiling(32, 24) / 2, rel=0.05)


def test_muon_with_no_matrix_of_its_own_has_adamws_ceiling():
    with pytest.warns(UserWarning, match="acts as AdLRAdamW"):
        optimizer = adlr.AdLRMuon([{"params": body(512).parameters(), "muon": False}])
    assert adlr.diagnostics(step(optimizer))["ceiling"] == ceiling(body(512))


@pytest.mark.parametrize(("width", "gain"), [(48, 1.0), (169, 1.5), (676, 3.0)])
def test_on_trained_weights_muons_ceiling_gains_on_adamws_by_the_root_of_the_width(width, gain):
    muon = adlr.AdLRMuon(body(width), pretrained=True)
    expected = gain * ceiling(body(width), pretrained=True)
    assert adlr.diagnostics(step(muon))["ceiling"] == pytest.approx(expected)


@pytest.mark.parametrize("learnt", [False, True])
def test_one_matrix_under_muon_does_not_lift_the_ceiling_of_many_under_adamw(learnt):
    model = body(512, 8, learnt)
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "muon": False}]
    optimizer = adlr.AdLRMuon(groups)
    assert adlr.diagnostics(step(optimizer))["ceiling"] == ceiling(body(512, 8, learnt))


def encoder(family, depth, width=192):
    sizes = {"hidden_size": width, "intermediate_size": 1_536, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=9, num_hidden_layers=depth, **sizes
    )
    return transformers.AutoModel.from_config(config)


def uses(given):
    """How often the ceiling counts each trained matrix."""
    for weight in given:
        nn.init.constant_(weight, 0.01)
    squares = sum(min(w.shape) ** 2 for w in given if w.ndim > 1 and w.requires_grad)
    return pytest.approx((0.01 * 13 / ceiling(given, pretrained=True)) ** 2 / squares, rel=1e-3)


def test_alberts_block_is_taken_to_repeat_though_its_embeddings_are_frozen_or_left_out():
    model = encoder("albert", 12)
    assert uses(list(model.parameters())) == 144
    model.embeddings.requires_grad_(False)
    assert uses(list(model.parameters())) == 144
    assert uses(list(model.encoder.parameters())) == 144


def test_blocks_with_weights_of_their_own_act_once_though_only_the_last_trains():
    model = encoder("bert", 2)
    assert uses(list(model.parameters())) == 1
    model.requires_grad_(False).encoder.layer[-1].requires_grad_()
    assert uses(list(model.parameters())) == 1


@pytest.mark.parametrize(("layers", "times"), [(2, 144), (24, 1)])
def test_the_adapters_of_a_few_wide_layers_are_taken_to_repeat(layers, times):
    adapters = [nn.Parameter(torch.zeros(shape)) for shape in [(8, 768), (768, 8)] * layers]
    state = step(adlr.AdLRAdamW(adapters)).state_dict()["param_groups"][0]["adlr"]
    assert state["numbers"]["adapters"]["reach"] == pytest.approx(
        2.5 / (times * layers * 16) ** 0.5
    )


@pytest.mark.parametrize(
    ("family", "depth", "adapted", "whole", "times"),
    [
        ("albert", 12, {"target_modules": ["query", "value"]}, True, 144),
        ("albert", 12, {"target_modules": ["query", "value"]}, False, 144),
        ("albert", 12, {"target_modules": "all-linear"}, True, 144),
        ("albert", 12, {"target_modules": "all-linear"}, False, 144),
        ("bert", 2, {"layers_to_transform": [1]}, True, 1),
        ("bert", 6, {"target_modules": ["intermediate.dense"]}, False, 1),  # as on DistilGPT2
    ],
)
def test_lora_is_taken_to_repeat_on_albert_but_not_on_a_shallow_stack(
    family, depth, adapted, whole, times
):
    base = encoder(family, depth, width=384)
    model = get_peft_model(base, LoraConfig(r=8, **adapted))
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = adlr.AdLRAdamW(model if whole else adapters)
    state = step(optimizer).state_dict()["param_groups"][0]["adlr"]
    span = (times * len(adapters) * 8) ** 0.5
    assert state["numbers"]["adapters"]["reach"] == pytest.approx(2.5 / span)


@pytest.mark.parametrize("keep_best", [False, True])
def test_the_new_head_of_a_repeated_block_starts_low_and_stays_slow(keep_best):
    def head(layers):
        adapters = [nn.Parameter(torch.zeros(shape)) for shape in [(8, 768), (768, 8)] * layers]
        optimizer = adlr.AdLRAdamW([*adapters, *body(depth=1).parameters()], keep_best=keep_best)
        first = told(step(optimizer))["fresh"][1]
        for _ in range(20):  # a steady gradient, which raises either rate as fast as it can rise
            optimizer.step()
        return first, told(optimizer)["fresh"][1]

    assert [4 * rate for rate in head(2)] == pytest.approx(head(24), rel=0.1)


def test_auto_wants_the_model():
    with pytest.raises(TypeError, match="the model itself"):
        adlr.auto(body().parameters())


def test_a_critic_with_spectral_norm_is_still_a_plain_mlp():
    layers = map(nn.utils.parametrizations.spectral_norm, body(depth=2))
    assert type(adlr.auto(nn.Sequential(*layers, nn.Linear(128, 1)))) is adlr.AdLRAdamW


def test_explain_names_what_sets_the_rate():
    model, optimizer = setup("adamw", total_steps=400)
    assert "no step yet" in str(optimizer)
    train(model, optimizer, 3)
    assert "warming up" in str(optimizer) == adlr.explain(optimizer)
    train(model, optimizer, range(3, 250))
    assert "Annealing has brought the rate down to 50." in str(optimizer)
    assert "for a target of -0.45" in str(optimizer)
    adlr.set_adapting(optimizer, False)
    assert "set_adapting holds it" in str(optimizer)
    assert "max_lr sets it" in str(trained("adamw", 9, max_lr=1e-6)[1])
    assert "min_lr sets it" in str(trained("adamw", 9, min_lr=0.1)[1])


def test_the_rate_stays_under_the_ceiling_that_is_reported(kind):
    model, optimizer = setup(kind)
    for index in range(300):
        assert train(model, optimizer, [index])[0] <= adlr.diagnostics(optimizer)["ceiling"]


def test_a_body_waits_for_a_new_head_while_its_steps_point_one_way():
    def rates(gradient):
        model = body(512, 8, learnt=True).append(nn.Linear(512, 10))
        optimizer = adlr.AdLRAdamW(model, total_steps=400)
        for _ in range(80):
            for weight in model.parameters():
                weight.grad = gradient(weight)
            optimizer.step()
        return {part: rate for part, (_, rate) in told(optimizer).items()}

    coherent, noisy = rates(torch.ones_like), rates(torch.randn_like)
    assert coherent["trained"] < 0.6 * noisy["trained"]
    assert coherent["fresh"] >= noisy["fresh"]


def test_auto_resumes_as_it_began_though_the_weights_are_trained_by_now():
    first = step(adlr.auto(normalised(), total_steps=9), 3)
    resumed = adlr.auto(normalised(learnt=True), total_steps=9)
    assert type(resumed) is adlr.AdLRAdamW
    scheduler = torch.optim.lr_scheduler.LambdaLR(resumed, lambda _: 1)
    with pytest.raises(ValueError, match="another model"):
        resumed.load_state_dict(step(adlr.auto(normalised(depth=5))).state_dict())
    assert type(resumed) is adlr.AdLRAdamW
    resumed.load_state_dict(first.state_dict())
    scheduler.step()
    assert adlr.explain(resumed) == adlr.explain(first)
    assert "AdLRMuon with the drift rule, after step 4" in adlr.explain(step(resumed))


def test_pretrained_corrects_the_guess_of_a_saved_run():
    model = body()
    resumed = adlr.AdLRAdamW(model, pretrained=True)
    resumed.load_state_dict(step(adlr.AdLRAdamW(model), 3).state_dict())
    resumed.load_state_dict(resumed.state_dict())  # as accelerate does
    assert told(step(resumed)).keys() == {"trained"}


def test_a_slow_group_for_the_body_does_not_slow_it_twice():
    def moved(lr):
        model, head = body(learnt=True), nn.Linear(128, 10)
        groups = [{"params": model.parameters(), "lr": lr}, {"params": head.parameters()}]
        step(adlr.AdLRAdamW(groups, lr=1e-3))
        return model[0].weight - body(learnt=True)[0].weight

    torch.testing.assert_close(moved(1e-5), moved(1e-3), rtol=1e-3, atol=1e-8)


def test_a_norms_gains_do_not_pass_for_large_weights():
    gains = [nn.Parameter(1 + 0.1 * torch.randn(768)) for _ in range(24)]
    assert ceiling(gains) < 0.02
    assert counts([*gains, *with_lora().parameters()]) == {"low-rank adapters": 28}


def test_a_narrow_transformer_is_no_adapter():
    layers = nn.Sequential(*[nn.TransformerEncoderLayer(64, 4) for _ in range(2)])
    parts = counts(nn.Sequential(nn.Embedding(1_000, 64), layers))
    assert parts.keys() == {"fresh", "fresh embedding tables"}
