import pytest
import torch
from harness import backward, batch, flat, held_out, setup, through_file, train, trained
from torch import nn

import adlr


def test_a_ceiling_holds(kind):
    rates = train(*setup(kind, lr=1e-4, max_lr=5e-4), 100)
    assert max(rates) == 5e-4


def test_a_floor_holds(kind):
    rates = train(*setup(kind, min_lr=0.02), 100)
    assert min(rates) == 0.02


def test_equal_bounds_make_adamw_torchs():
    ours, _ = trained("adamw", 50, torch.float64, min_lr=0.01, max_lr=0.01, weight_decay=0.1)
    theirs, _ = setup("adamw", torch.float64)
    optimizer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.85, 0.99), 1e-12, weight_decay=0.1)
    for step in range(50):
        backward(theirs, step)
        optimizer.step()
    torch.testing.assert_close(flat(ours), flat(theirs))


def test_adapting_stops_and_starts_again(kind):
    model, optimizer = trained(kind, 10)
    held = adlr.current_lr(optimizer)
    adlr.set_adapting(optimizer, False)
    assert set(train(model, optimizer, range(10, 30))) == {held}
    adlr.set_adapting(optimizer, True)
    assert len(set(train(model, optimizer, range(30, 50)))) > 1


def test_drift_has_no_rate_to_hold_before_its_first_step(drift_kind):
    with pytest.raises(ValueError, match="no rate to hold"):
        adlr.set_adapting(setup(drift_kind)[1], False)


def test_the_signal_goes_from_travel_to_jitter(drift_kind):
    model, optimizer = trained(drift_kind, 10)
    assert adlr.diagnostics(optimizer)["signal"] > 0
    train(model, optimizer, range(10, 1_000))
    assert -1.5 < adlr.diagnostics(optimizer)["signal"] < 0


def test_the_average_is_the_weighted_mean_of_the_path(kind):
    model, optimizer = setup(kind, torch.float64, average=True)
    path = []
    for step in range(30):
        train(model, optimizer, [step])
        path.append(flat(model))
    weights = (torch.arange(1.0, 31).double()[:, None] + torch.arange(8)).prod(1)
    with adlr.averaged(optimizer):
        torch.testing.assert_close(flat(model), weights @ torch.stack(path) / weights.sum())
    assert flat(model).equal(path[-1])


def test_the_average_looks_far_back_at_first_and_ends_on_the_last_weights():
    model, optimizer = setup("adamw", torch.float64, average=True, total_steps=120)
    path = [flat(model) for step in range(30) if train(model, optimizer, [step])]
    weights = (torch.arange(1.0, 31).double()[:, None] + torch.arange(2)).prod(1)
    with adlr.averaged(optimizer):
        torch.testing.assert_close(flat(model), weights @ torch.stack(path) / weights.sum())
    train(model, optimizer, range(30, 120))
    last = held_out(model)
    with adlr.averaged(optimizer):
        assert held_out(model) == pytest.approx(last, rel=0.01)


def test_the_average_beats_the_last_weights(drift_kind):
    model, optimizer = trained(drift_kind, 600, average=True)
    last = held_out(model)
    with adlr.averaged(optimizer):
        assert held_out(model) < last


def test_the_weights_come_back_after_an_error():
    model, optimizer = trained("adamw", 20, average=True)
    before = flat(model)
    with pytest.raises(KeyError), adlr.averaged(optimizer):
        raise KeyError
    assert flat(model).equal(before)


def test_no_average_is_an_error():
    with pytest.raises(ValueError, match="average=True"), adlr.averaged(setup("sgd")[1]):
        pass


class Normalised(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 1))


@pytest.mark.parametrize(
    "form",
    [lambda x, y: x, lambda x, y: (x, y), lambda x, y: {"input": x}],
    ids=["x", "xy", "dict"],
)
def test_batch_norm_follows_the_averaged_weights_and_comes_back(form):
    model = Normalised()
    optimizer = adlr.AdLRAdamW(model, average=True)
    train(model, optimizer, 50)
    before, data = through_file(model.state_dict()), [batch(step) for step in range(4)]
    with adlr.averaged(optimizer, model, (form(*pair) for pair in data)):
        assert not model[1].training
        inputs = model[0](torch.cat([x for x, _ in data]))
        torch.testing.assert_close(model[1].running_mean, inputs.mean(0))
    assert model[1].training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("batches", "message"), [(None, "has batch norm"), ([], "are empty")])
def test_batch_norm_with_no_batches_is_refused(batches, message):
    model = Normalised()
    optimizer = adlr.AdLRAdamW(model, average=True)
    train(model, optimizer, 3)
    before = through_file(model.state_dict())
    with pytest.raises(ValueError, match=message), adlr.averaged(optimizer, model, batches):
        pass
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
