import pytest
import torch
from harness import KINDS, backward, flat, network, through_file, train, trained

import adlr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
OPTIONS = {"total_steps": 80, "weight_decay": 0.01}


def on_cuda(kind):
    model = network().cuda()
    return model, KINDS[kind](model.parameters(), **OPTIONS)


def assert_matches_the_cpu(model, kind, steps):
    expected = flat(trained(kind, steps, **OPTIONS)[0])
    torch.testing.assert_close(flat(model).cpu(), expected, rtol=1e-2, atol=1e-3)


def test_a_step_never_waits_for_the_device(class_kind):
    model, optimizer = on_cuda(class_kind)
    train(model, optimizer, 1)  # the first step moves the rule's numbers to the device
    for step in range(1, 60):
        backward(model, step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_matches_the_cpu(model, class_kind, 60)


def test_a_captured_step_adapts_and_skips(class_kind):
    model, optimizer = on_cuda(class_kind)
    train(model, optimizer, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    captured = [weight.grad for weight in model.parameters()]
    for step in (None, *range(3, 60)):
        backward(model, step or 0, 1.0 if step else torch.nan)
        torch._foreach_copy_(captured, [weight.grad for weight in model.parameters()])
        graph.replay()
    assert adlr.diagnostics(optimizer)["skipped"] == 1
    assert_matches_the_cpu(model, class_kind, 60)


def test_a_run_moves_from_the_cpu_to_the_gpu(kind):
    first, first_optimizer = trained(kind, 10, **OPTIONS)
    model, optimizer = on_cuda(kind)
    model.load_state_dict(first.state_dict())
    optimizer.load_state_dict(through_file(first_optimizer.state_dict()))
    train(model, optimizer, range(10, 20))
    assert_matches_the_cpu(model, kind, 20)
