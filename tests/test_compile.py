"""One graph, whatever the rate does."""

import pytest
import torch
from harness import backward, batch, flat, setup, train
from torch._dynamo.testing import CompileCounterWithBackend

import adlr


@pytest.fixture(autouse=True)
def no_head(monkeypatch):
    """A head has a rule of its own in the graph, which takes far longer to compile."""
    monkeypatch.setattr("adlr.rules.drift.heads.find", lambda _: [])


def compiled_run(kind, backend, steps, scheduled=False):
    def build():
        lr = torch.tensor(1e-3) if scheduled else 1e-3
        model, optimizer = setup(kind, torch.float64, lr=lr, total_steps=100, weight_decay=0.01)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99) if scheduled else None
        return model, optimizer, decay

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    model, optimizer, decay = build()
    compiled = torch.compile(optimizer.step, backend=counter, fullgraph=not scheduled)
    for step in range(steps):
        if step == 2:
            graphs = counter.frame_count  # the first step makes the state, so it has its own
        if step == 7:
            backward(model, step, torch.nan)
            compiled()
        backward(model, step)
        compiled()
        if decay:
            decay.step()
    assert 0 < counter.frame_count == graphs
    twin, eager, decay = build()
    train(twin, eager, steps, decay)
    torch.testing.assert_close(flat(model), flat(twin))
    assert adlr.diagnostics(optimizer) == pytest.approx(adlr.diagnostics(eager) | {"skipped": 1})
    backward(model, 0, torch.nan)
    with pytest.raises(RuntimeError, match="stay NaN"):  # and is not skipped for ever in silence
        [compiled() for _ in range(100)]


@pytest.mark.parametrize("kind", ["sgd", "muon", "paper", "caffe"])  # inductor takes "adamw"
def test_a_step_is_one_graph_that_is_never_recompiled(kind):
    compiled_run(kind, "aot_eager", 60)


@pytest.mark.parametrize("kind", ["adamw", "paper", "caffe"])  # no direction sees the scheduler
def test_a_scheduler_on_a_tensor_lr_does_not_recompile(kind):
    compiled_run(kind, "eager", 20, scheduled=True)


@torch._inductor.config.patch({"cpp.vec_isa_ok": True})  # spares a probe for each CPU feature
def test_inductor():
    compiled_run("adamw", "inductor", 60)


def test_weights_that_are_unfrozen_under_a_compiled_step():
    def run(wrap):
        model, optimizer = setup("adamw", torch.float64, total_steps=40)
        step = wrap(optimizer.step)
        for index in range(20):
            model[0].requires_grad_(index >= 10)
            backward(model, index)
            step()
        return flat(model)

    torch.compiler.reset()
    compiled = run(lambda step: torch.compile(step, backend="eager", fullgraph=True))
    torch.testing.assert_close(compiled, run(lambda step: step))


def test_a_head_leaves_within_one_graph(monkeypatch):
    def run(wrap):
        model, optimizer = setup("adamw", torch.float64, total_steps=40, weight_decay=0.1)
        step = wrap(optimizer.step)
        for _ in range(20):
            model.zero_grad()
            (model(batch(0)[0].double()) - 1e4).square().mean().backward()
            step()
        assert "head" in adlr.explain(optimizer)
        return flat(model)

    monkeypatch.undo()
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = run(lambda step: torch.compile(step, backend=counter, fullgraph=True))
    torch.testing.assert_close(compiled, run(lambda step: step))
    assert counter.frame_count <= 2


def test_a_compiled_step_keeps_the_rounding_error():
    torch.compiler.reset()
    weight = torch.ones(8, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizer = adlr.AdLRAdamW([weight], min_lr=5e-4, max_lr=5e-4)
    step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True)
    for _ in range(50):
        step()
    assert weight.tolist() == pytest.approx([0.975] * 8, abs=0.003)


def test_adaptive_runs_eagerly_inside_a_compiled_function():
    torch.compiler.reset()
    model, optimizer = setup("wrapped")
    step = torch.compile(optimizer.step, backend="eager")
    for index in range(5):
        backward(model, index)
        step()
    twin, eager = setup("wrapped")
    train(twin, eager, 5)
    assert flat(model).equal(flat(twin))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(optimizer.step, backend="eager", fullgraph=True)()
