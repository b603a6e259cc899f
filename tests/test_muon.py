"""Which parameters are orthogonalised."""

import pytest
import torch
import transformers
from harness import network
from peft import LoraConfig, get_peft_model
from torch import nn

import adlr
from adlr.directions.orthogonal import orthogonalise

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def orthogonalised(model, params=None):
    optimizer = adlr.AdLRMuon(params or model)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None
    optimizer.step()
    return [
        n for n, w in model.named_parameters() if "momentum_buffer" in optimizer.state.get(w, {})
    ]


def layers(names):
    return sorted(name.split(".")[-2] for name in names)


def gpt2(**options):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **options))


@pytest.mark.parametrize("tied", [True, False])
def test_gpt2_and_its_own_conv1d(tied):
    found = orthogonalised(gpt2(tie_word_embeddings=tied))
    assert layers(found) == ["c_attn", "c_fc", "c_proj", "c_proj"]


@pytest.mark.parametrize("task", ["ForCausalLM", "ForSequenceClassification"])
def test_llama(task):
    model = getattr(transformers, f"Llama{task}")(transformers.LlamaConfig(**SIZES))
    expected = [f"{name}_proj" for name in ("down", "gate", "k", "o", "q", "up", "v")]
    assert layers(orthogonalised(model)) == expected


def test_vit_keeps_its_tokens_patches_and_head_out():
    config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)
    found = orthogonalised(transformers.ViTForImageClassification(config))
    assert len(found) == 6
    assert all("layer" in name for name in found)


def test_lora_matrices_are_hidden():
    model = get_peft_model(gpt2(), LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    assert [name.split(".")[-3] for name in orthogonalised(model)] == ["lora_A", "lora_B"]


def test_plain_layers():
    model = nn.Sequential(
        *(nn.Embedding(9, 4), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.LayerNorm([4, 4])),
        *(nn.LSTM(4, 4), nn.Linear(4, 3)),
    )
    assert orthogonalised(model) == ["1.weight", "4.weight_ih_l0", "4.weight_hh_l0"]


def test_a_head_is_found_by_name_wherever_it_is_declared():
    model = nn.ModuleDict({"head": nn.Linear(4, 3), "body": nn.Linear(4, 4)})
    assert orthogonalised(model) == ["body.weight"]


def test_bare_parameters_go_by_shape():
    shapes = {"a": (4, 4), "b": (4, 3, 2, 2), "c": (4,), "d": (1, 5, 4), "e": (20_001, 2)}
    model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    assert orthogonalised(model, model.parameters()) == ["a", "b"]


def test_groups_override_the_choice():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(2, 20_001))
    groups = [{"params": layer.parameters(), "muon": bool(i)} for i, layer in enumerate(model)]
    assert orthogonalised(model, groups) == ["1.weight"]


@pytest.mark.parametrize("params", [nn.Linear(4, 4), [network()[0].bias]], ids=["module", "bare"])
def test_finding_none_is_never_silent(params):
    with pytest.warns(UserWarning, match="no hidden matrix"):
        adlr.AdLRMuon(params)


def test_the_move_is_that_of_torchs_muon(torchs_iteration):
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(96, 64), (64, 96), (64, 96)]]
    start, theirs = [w.clone() for w in ours], [w.clone() for w in ours]
    optimizers = (
        adlr.AdLRMuon(ours, momentum=0.95, weight_decay=0.1, min_lr=0.1, max_lr=0.1),
        torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, origin in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - origin).norm()


def with_singular_values(values, shape):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(side, len(values))).Q for side in shape)
    return left * values @ right.T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(64, 64), (64, 256), (256, 64)], ids=str)
@pytest.mark.parametrize("decades", [0, 1, 2])
def test_singular_values_come_near_one(decades, shape, dtype):
    matrix = with_singular_values(torch.logspace(0, -decades, 64), shape)
    values = torch.linalg.svdvals(orthogonalise(matrix[None].to(dtype)).float())
    assert 0.5 < values.min() < values.max() < 1.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 5, 30])
def test_rounding_does_not_make_a_matrix_of_low_rank_explode(rank, dtype):
    torch.manual_seed(0)
    rows = torch.randn(8, 96, rank) * torch.randn(8, 96, 1).exp()
    matrices = (rows @ torch.randn(8, rank, 384)).to(dtype)
    assert torch.linalg.svdvals(orthogonalise(matrices).float()).max() < 1.4


@pytest.mark.parametrize("scale", [1e-14, 1e-20, 1e-25, 1e-29, 1e-35])
def test_a_vanishing_gradient_moves_a_matrix_no_further_than_a_large_one(scale):
    torch.manual_seed(0)
    matrix, bias = torch.zeros(20, 20), torch.zeros(3)
    matrix.grad, bias.grad = scale * torch.randn(20, 20), torch.ones(3)
    adlr.AdLRMuon([matrix, bias], min_lr=1, max_lr=1).step()
    assert matrix.square().mean().sqrt() < 0.25


@pytest.mark.parametrize(
    "given", [lambda model: model, nn.Module.parameters], ids=["module", "bare"]
)
def test_each_of_a_stack_of_experts_moves_as_under_torchs_muon(given, torchs_iteration):
    torch.manual_seed(0)
    model = nn.ParameterDict({"experts": torch.zeros(8, 32, 16), "out": torch.zeros(2, 16)})
    model["experts"].grad = torch.randn(8, 32, 16) * torch.logspace(0, -1, 16)
    adlr.AdLRMuon(given(model), min_lr=0.01, max_lr=0.01).step()
    apart = [torch.zeros(32, 16) for _ in range(8)]
    for weight, grad in zip(apart, model["experts"].grad, strict=True):
        weight.grad = grad
    torch.optim.Muon(apart, 0.01, 0, adjust_lr_fn="match_rms_adamw").step()
    assert (model["experts"] - torch.stack(apart)).norm() < 0.05 * model["experts"].norm()


def test_a_convolution_with_a_long_kernel_is_one_matrix():
    torch.manual_seed(0)
    model, flattened = nn.Sequential(nn.Conv1d(4, 8, 31), nn.Linear(8, 2)), torch.zeros(8, 124)
    kernel = nn.init.zeros_(model[0].weight)
    flattened.grad = torch.randn(8, 124)
    kernel.grad = flattened.grad.view_as(kernel)
    for params in (model, [flattened]):
        adlr.AdLRMuon(params, min_lr=0.01, max_lr=0.01).step()
    torch.testing.assert_close(kernel.detach().flatten(1), flattened)


@pytest.mark.parametrize("tied", [True, False])
def test_names_keep_out_what_the_module_does(tied):
    model = gpt2(tie_word_embeddings=tied)
    assert orthogonalised(model, model.named_parameters()) == orthogonalised(model)


def test_timms_fallback_groups_get_adamw():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    groups = [
        {"params": layer.parameters(), "use_fallback": i == 0} for i, layer in enumerate(model)
    ]
    assert orthogonalised(model, groups) == ["1.weight"]


def test_a_loaded_state_keeps_the_choice_that_it_was_saved_with():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    orthogonalised(model)
    bare, named = adlr.AdLRMuon(model.parameters()), adlr.AdLRMuon(model.named_parameters())
    bare.step()
    named.load_state_dict(bare.state_dict())
    named.step()
    assert "momentum_buffer" in named.state[model[1].weight]
