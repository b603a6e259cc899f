"""`validate` and `load_best`."""

import math
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import KINDS, batch, flat, held_out, loss_on, network, setup, through_file, train
from hypothesis import given
from hypothesis import strategies as st
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import adlr
from adlr.notices import Notice
from adlr.validation import end_on_best


def check_after_each(model, optimizer, losses, start=0):
    """Ten steps before each loss. Gives the weights at each check, and all the rates."""
    weights, rates = [], []
    for index, loss in enumerate(losses, start):
        rates += train(model, optimizer, range(10 * index, 10 * index + 10))
        adlr.validate(optimizer, model, loss)
        weights.append(flat(model))
    return weights, rates


@given(st.lists(st.sampled_from([-1.0, 0.5, 2.0, math.nan, math.inf, -math.inf]), max_size=4))
def test_the_last_of_the_lowest_finite_losses_is_kept(losses):
    model, optimizer = setup("adamw", total_steps=50)
    weights, _ = check_after_each(model, optimizer, losses := [*losses, 1.0])
    lowest = min(filter(math.isfinite, losses))
    assert adlr.load_best(optimizer, model) == lowest
    assert flat(model).equal(weights[::-1][losses[::-1].index(lowest)])


def test_a_run_that_improves_takes_the_same_steps_as_without(kind, arithmetic):
    (model, optimizer), (twin, plain) = (setup(kind, total_steps=30) for _ in range(2))
    losses = iter([3, 2, 1])
    check_after_each(model, optimizer, [lambda: next(losses)] * 3)
    train(twin, plain, 30)
    assert flat(model).equal(flat(twin))


def test_the_rate_falls_as_the_best_loss_ages_and_a_new_best_lifts_it(drift_kind, arithmetic):
    model, optimizer = setup(drift_kind, min_lr=0.01, max_lr=0.01, keep_best=True)
    _, rates = check_after_each(model, optimizer, [1, 2, 2, 2, 2, 0, 0])
    assert rates[9::10] == pytest.approx([r / 100 for r in (1, 1, 1 / 4, 1 / 9, 1 / 16, 0.05, 1)])


def test_a_turn_and_the_annealing_never_multiply():
    model, optimizer = setup("adamw", min_lr=0.01, max_lr=0.01, total_steps=40)
    _, rates = check_after_each(model, optimizer, [1, 2, 2])
    assert rates[-1] == pytest.approx(0.01 / 4)
    assert "The validation loss has brought" in (words := str(_after_a_step(model, optimizer)))
    assert "The best validation loss, 1, was at step 10." in words


def _after_a_step(model, optimizer):
    train(model, optimizer, 1)
    return optimizer


def test_it_saves_a_run_that_memorises(drift_kind):
    (model, optimizer), (twin, plain) = (setup(drift_kind, total_steps=400) for _ in range(2))
    for step in range(1, 401):
        for net, its_optimizer in ((model, optimizer), (twin, plain)):
            its_optimizer.zero_grad()
            loss_on(net, *batch(0, 12)).backward()
            its_optimizer.step()
        if step % 10 == 0:
            adlr.validate(optimizer, model, lambda: held_out(model))
    assert adlr.load_best(optimizer, model) == held_out(model) < 0.8 * held_out(twin)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_function_scores_the_average_in_evaluation_mode(kind, dtype):
    (model, optimizer), seen = setup(kind, dtype, total_steps=100), []

    def score():
        assert not model.training
        assert not torch.is_grad_enabled()
        seen.append(flat(model))
        return -len(seen)

    weights, _ = check_after_each(model, optimizer, [score] * 2)
    assert model.training
    assert seen[0].equal(weights[0])  # the average begins at the first call
    with adlr.averaged(optimizer):
        assert seen[1].equal(flat(model))
    adlr.load_best(optimizer, model)
    assert flat(model).equal(seen[1])


def test_no_average_is_kept_against_the_users_word():
    model, optimizer = setup("adamw", total_steps=100, average=False)
    weights, _ = check_after_each(model, optimizer, [lambda: 1] * 2)
    adlr.load_best(optimizer, model)
    assert flat(model).equal(weights[1])


@pytest.mark.parametrize("batches", [None, [batch(step) for step in range(4)]])
def test_batch_norms_statistics_are_kept_with_the_weights(batches):
    model = nn.Sequential(network()[0], nn.BatchNorm1d(15), *network()[1:])
    optimizer, losses = adlr.auto(model, total_steps=60), []
    for start in range(0, 60, 20):
        train(model, optimizer, range(start, start + 20))
        score = lambda: held_out(model) + (len(losses) != 1)  # noqa: E731
        losses.append(adlr.validate(optimizer, model, score, batches))
    resumed = adlr.auto(model)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert adlr.load_best(resumed, model) == held_out(model.eval()) == losses[1]


def test_schedule_free_is_scored_and_kept_at_its_own_average():
    model = network()
    optimizer = adlr.Adaptive(AdamWScheduleFree(model.parameters()), keep_best=True)
    optimizer.train()
    scores = []

    def score():
        scores.append(held_out(model))
        return len(scores)

    check_after_each(model, optimizer, [score] * 2)
    adlr.load_best(optimizer, model)
    optimizer.eval()
    assert held_out(model) == scores[0]


def test_a_resume_is_bit_identical(kind):
    model, optimizer = setup(kind, total_steps=60)
    check_after_each(model, optimizer, [lambda: 2, lambda: 1, lambda: 3])
    twin = deepcopy(model)
    resumed = KINDS[kind](twin.parameters())
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    for run in ((model, optimizer), (twin, resumed)):
        check_after_each(*run, [lambda: 3] * 2, start=3)
    assert flat(twin).equal(flat(model))
    assert adlr.load_best(resumed, twin) == adlr.load_best(optimizer, model) == 1
    assert flat(twin).equal(flat(model))


def through_a_distributed_checkpoint(folder, **options):
    model, optimizer = setup("adamw", total_steps=60)
    weights, _ = check_after_each(model, optimizer, [1, 2])
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    model, optimizer = setup("adamw", **options)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return model, optimizer, weights[0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_holds_the_best_weights(tmp_path):
    model, optimizer, best = through_a_distributed_checkpoint(tmp_path, keep_best=True)
    assert adlr.load_best(optimizer, model) == 1
    assert flat(model).equal(best)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_best_weights_that_were_not_loaded_are_never_made_up(tmp_path):
    model, optimizer, _ = through_a_distributed_checkpoint(tmp_path)
    with pytest.warns(Notice, match="keep_best=True"), pytest.raises(ValueError, match="no best"):
        adlr.load_best(optimizer, model)


def test_weights_that_join_later_go_back_to_where_they_were():
    model, optimizer = setup("adamw", total_steps=60)
    model[0].requires_grad_(False)
    weights, _ = check_after_each(model, optimizer, [1])
    model[0].requires_grad_(True)
    check_after_each(model, optimizer, [2], start=1)
    adlr.load_best(optimizer, model)
    assert flat(model).equal(weights[0])


def test_weights_that_another_optimizer_trains_and_odd_buffers_are_kept_too():
    model = network()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    model.register_buffer("late", None)
    model.register_buffer("growing", torch.ones(1))
    optimizer, before = adlr.AdLRAdamW(model[0], total_steps=9), flat(model)
    adlr.validate(optimizer, torch.compile(model), 1)
    model[2].weight.data += 1
    model.graph, model.late, model.growing = 2 * model.graph, torch.ones(2), torch.zeros(5)
    adlr.load_best(optimizer, model)
    assert flat(model).equal(before)
    assert (model.graph.to_dense().trace(), model.growing.tolist()) == (3, [1])
    with pytest.raises(ValueError, match="not the model that was validated"):
        adlr.load_best(optimizer, network())


def test_a_frozen_teacher_is_kept_and_a_frozen_body_is_not_copied():
    student, teacher, body = network(), network(1), nn.Linear(200, 200)
    model = nn.ModuleList([student, teacher.requires_grad_(False), body.requires_grad_(False)])
    optimizer, before = adlr.AdLRAdamW(student, total_steps=9), flat(model)
    adlr.validate(optimizer, model, 1)
    teacher[2].weight.data.lerp_(student[2].weight.data, 0.5)
    adlr.load_best(optimizer, model)
    assert flat(model).equal(before)
    assert len(optimizer.state_dict()["param_groups"][0]["adlr"]["best"]["rest"]) < 200 * 200


def test_a_weight_that_seldom_has_a_gradient_is_averaged_over_all_steps():
    often, seldom = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    optimizer = adlr.AdLRAdamW([often, seldom], average=True)
    for step in range(60):
        often.grad, seldom.grad = torch.ones(2), torch.ones(2) if step < 20 else None
        optimizer.step()
    last = flat([seldom])
    with adlr.averaged(optimizer):
        torch.testing.assert_close(flat([seldom]), last, rtol=1e-3, atol=0)


def test_the_first_call_moves_no_buffer_that_a_cuda_graph_could_hold(class_kind):
    model, optimizer = setup(class_kind, average=True)
    train(model, optimizer, 3)
    before = dict(optimizer.state[model[2].weight])
    adlr.validate(optimizer, model, lambda: 1)
    assert all(optimizer.state[model[2].weight][name] is before[name] for name in before)


def test_a_check_before_any_training_does_not_choke_the_run():
    model, optimizer = setup("adamw", min_lr=0.01, max_lr=0.01, keep_best=True)
    adlr.validate(optimizer, model, 1)
    assert check_after_each(model, optimizer, [2, 2])[1][-1] == pytest.approx(0.01)


def test_dropping_steps_of_a_run_that_was_improving_is_said():
    model, optimizer = setup("adamw", total_steps=60)
    check_after_each(model, optimizer, [2, 1])
    train(model, optimizer, 7)
    last = flat(model)
    end_on_best(optimizer, model)
    assert flat(model).equal(last)
    with pytest.warns(Notice, match="drops the last 7 steps"):
        adlr.load_best(optimizer, model)


def test_after_forgetting_other_weights_are_scored_as_they_are():
    model, optimizer = setup("adamw", total_steps=60)
    check_after_each(model, optimizer, [lambda: 0, lambda: 1])
    model.load_state_dict(network(seed=1).state_dict())
    adlr.forget_best(optimizer)
    adlr.validate(optimizer, model, lambda: held_out(model))
    assert adlr.load_best(optimizer, model) == held_out(network(seed=1))


def test_before_the_first_step_and_under_inference_mode(kind):
    model, optimizer = setup(kind, total_steps=60)
    before = flat(model)
    with torch.inference_mode():
        adlr.validate(optimizer, model, lambda: 1)
    check_after_each(model, optimizer, [2])
    adlr.load_best(optimizer, model)
    assert flat(model).equal(before)


@pytest.mark.parametrize("loss", [None, torch.ones(2), {"loss": 1}, lambda: None])
def test_a_loss_that_is_no_number_changes_nothing(loss):
    model, optimizer = setup("adamw", average=True)
    train(model, optimizer, 5)
    before = flat(model)
    with pytest.raises(TypeError, match="must be one number"):
        adlr.validate(optimizer, model, loss)
    assert flat(model).equal(before)
    with pytest.raises(ValueError, match="no best weights"):
        adlr.load_best(optimizer, model)
