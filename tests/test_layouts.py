import pytest
import torch
from harness import KINDS, flat, sampling, through_file
from torch import nn

LAST, FIRST = torch.channels_last, torch.contiguous_format


def convnet(kind, layout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 20, 3), nn.Tanh(), nn.Conv2d(20, 4, 2)).double()
    model.to(memory_format=layout)
    return model, KINDS[kind](model.parameters(), weight_decay=0.01)


def run(model, optimizer, steps, grad_layout=None):
    for step in steps:
        x = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(step)).double()
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        for layer in model[::2] if grad_layout else ():
            layer.weight.grad = layer.weight.grad.contiguous(memory_format=grad_layout)
        optimizer.step()
    return flat(model)


@pytest.fixture(params=[True, False], ids=["sampled", "whole"], autouse=True)
def _model_size(request):
    with sampling(request.param):
        yield


@pytest.mark.parametrize(("layout", "grad_layout"), [(LAST, LAST), (LAST, FIRST), (FIRST, LAST)])
def test_layouts_give_the_same_run(kind, layout, grad_layout):
    expected = run(*convnet(kind, FIRST), range(20))
    torch.testing.assert_close(run(*convnet(kind, layout), range(20), grad_layout), expected)


@pytest.mark.parametrize(("before", "after"), [(FIRST, LAST), (LAST, FIRST)])
@pytest.mark.parametrize("how", ["resumed", "converted"])
def test_the_layout_may_change_midway(kind, before, after, how):
    model, optimizer = convnet(kind, before)
    run(model, optimizer, range(10))
    if how == "converted":
        model.to(memory_format=after)
    else:
        saved = through_file([model.state_dict(), optimizer.state_dict()])
        model, optimizer = convnet(kind, after)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    expected = run(*convnet(kind, FIRST), range(20))
    torch.testing.assert_close(run(model, optimizer, range(10, 20)), expected)


def test_a_large_weight_is_staged_in_blocks_with_the_same_result(kind, monkeypatch):
    def stepped(chunk):
        monkeypatch.setattr("adlr.tensors.kernels.CHUNK", chunk)
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(11, 6, dtype=torch.float16))
        optimizer = KINDS[kind]([weight])
        for _ in range(20):
            weight.grad = weight.detach() + torch.randn_like(weight)
            optimizer.step()
        return weight, optimizer.state[weight]

    torch.testing.assert_close(stepped(24), stepped(66))
