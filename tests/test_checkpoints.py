import json
import pickle
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    DRIFT_KINDS,
    KINDS,
    assert_same_state,
    flat,
    network,
    setup,
    through_file,
    train,
    trained,
    undisturbed,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import adlr

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

POINTS, END = (0, 1, 2, 10, 61), 90
OPTIONS = {"total_steps": 100, "weight_decay": 0.01}
RELEASED = Path(__file__).with_name("format_1.pt")


def resume(kind, saved, step, **options):
    model, optimizer = setup(kind, seed=1, **options)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, range(step, END))
    return flat(model)


def checkpoint(kind, step, **options):
    model, optimizer = trained(kind, step, **options)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def test_a_resume_in_a_new_process_is_bit_identical(tmp_path):
    path = tmp_path / "states.pt"
    torch.save({(k, t): checkpoint(k, t, **OPTIONS) for k in KINDS for t in POINTS}, path)
    code = (
        "import sys, torch; from test_checkpoints import resume; torch.set_num_threads(1);"
        "saved = torch.load(sys.argv[1], weights_only=True);"
        "torch.save({(k, t): resume(k, s, t) for (k, t), s in saved.items()}, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=Path(__file__).parent)
    expected = {kind: flat(undisturbed(kind, END, **OPTIONS)) for kind in KINDS}
    results = torch.load(path)
    assert len(results) == len(KINDS) * len(POINTS)
    for (kind, step), weights in results.items():
        assert weights.equal(expected[kind]), (kind, step)


@pytest.mark.parametrize("step", POINTS)
def test_a_copy_runs_on_alone(kind, step):
    original = trained(kind, step, **OPTIONS)
    for model, optimizer in (original, deepcopy(original), pickle.loads(pickle.dumps(original))):
        train(model, optimizer, range(step, END))
        assert flat(model).equal(flat(undisturbed(kind, END, **OPTIONS)))


@pytest.mark.parametrize(("step", "flatten"), [(0, True), (1, False), (61, False), (61, True)])
def test_distributed_checkpoint(kind, step, flatten, tmp_path):
    if (kind, step) == ("wrapped", 0):
        pytest.skip("the step of nothing that shows its state counts, as it does without adlr")
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state(model, optimizer):
        return dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))

    dcp.save(state(*trained(kind, step, **OPTIONS)), checkpoint_id=tmp_path)
    model, optimizer = setup(kind, seed=1, **OPTIONS)
    loaded = state(model, optimizer)
    dcp.load(loaded, checkpoint_id=tmp_path)
    parts = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
    set_state_dict(model, optimizer, **parts, options=options)
    train(model, optimizer, range(step, END))
    assert flat(model).equal(flat(undisturbed(kind, END, **OPTIONS)))


def test_loading_shares_no_memory(class_kind):
    source = trained(class_kind, 10)[1].state_dict()
    untouched = deepcopy(source)
    model, optimizer = setup(class_kind)
    optimizer.load_state_dict(source)
    train(model, optimizer, 5)
    assert_same_state(source, untouched)


def test_the_constructors_total_steps_survives_loading(drift_kind):
    model, optimizer = trained(drift_kind, 100, total_steps=100)
    longer = KINDS[drift_kind](model.parameters(), total_steps=1_000)
    longer.load_state_dict(through_file(optimizer.state_dict()))
    assert train(model, longer, [100])[0] > 10 * adlr.current_lr(optimizer)


def foreign_states(kind):
    for other in KINDS.keys() - {kind}:
        yield trained(other, 3)[1].state_dict(), "this state is from Ad"
    yield torch.optim.Adagrad(network().parameters()).state_dict(), "not saved by an adlr"
    for model in (network(width=7), network().append(torch.nn.Linear(1, 1))):
        optimizer = KINDS[kind](model.parameters())
        train(model, optimizer, 3)
        yield optimizer.state_dict(), "another model"
    future = trained(kind, 3)[1].state_dict()
    future["param_groups"][0]["adlr"]["format"] = 3
    yield future, "format 3.*upgrade"


def test_a_foreign_state_is_refused_and_changes_nothing(kind):
    _, optimizer = trained(kind, 10)
    before = deepcopy(optimizer.state_dict())
    for state, message in foreign_states(kind):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_same_state(optimizer.state_dict(), before)


def test_format_1_loads_whole_and_trains_on(class_kind):
    """`format_1.pt` holds `checkpoint(kind, 30, average=True, **OPTIONS)`. Never write it again."""
    saved = torch.load(RELEASED, weights_only=True)[class_kind]
    model, optimizer = setup(class_kind, seed=1)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert adlr.diagnostics(optimizer).items() >= saved["diagnostics"].items()
    migrated = through_file(optimizer.state_dict())
    for key, old in saved["optimizer"]["state"].items():
        kept = {name: tensor for name, tensor in old.items() if name != "anchor"}
        torch.testing.assert_close(
            {k: migrated["state"][key][k] for k in kept}, kept, rtol=0, atol=0
        )
    optimizer.load_state_dict(migrated)
    rates = train(model, optimizer, range(30, 100))
    if class_kind in DRIFT_KINDS:  # the same rate, one step further into the annealing
        assert rates[0] == pytest.approx(saved["diagnostics"]["lr"] * 70 / 71)
        assert rates[1:4] == pytest.approx(saved["next_rates"][1:], rel=0.3)
        assert rates[-1] < 0.05 * rates[0]
    else:
        assert rates[:4] == pytest.approx(saved["next_rates"], rel=1e-3)
    assert "after step 100 of 100" in adlr.explain(optimizer)


def test_format_1_that_is_put_in_place_as_zero_does_it(class_kind):
    saved = torch.load(RELEASED, weights_only=True)[class_kind]
    model, optimizer = setup(class_kind)
    model.load_state_dict(saved["model"])
    old = deepcopy(saved["optimizer"])
    optimizer.param_groups[0].update(old["param_groups"][0], params=list(model.parameters()))
    optimizer.state.update(zip(model.parameters(), old["state"].values(), strict=True))
    train(model, optimizer, range(30, END))
    assert flat(model).equal(resume(class_kind, saved, 30))


def test_shared_numbers_are_saved_by_name_as_plain_numbers(kind, arithmetic):
    groups = trained(kind, 5)[1].state_dict()["param_groups"]
    shared = json.loads(json.dumps(groups[0]["adlr"]))
    assert shared == groups[0]["adlr"]
    assert (shared["format"], shared["numbers"]["clock"]["step"]) == (2, 5)


def test_format_2_with_its_first_sample_and_numbers(drift_kind):
    model, optimizer = trained(drift_kind, 30)
    saved, rate = through_file(optimizer.state_dict()), adlr.current_lr(optimizer)
    for state in saved["state"].values():
        state["anchor"] = state.pop("sample")[0]
        del state["shape"]
    fresh = saved["param_groups"][0]["adlr"]["numbers"]["fresh"]
    fresh["pull"] = fresh.pop("last_step")
    fresh["target"] = -fresh.pop("slack")
    del fresh["alive"], fresh["most_alive"]
    optimizer.load_state_dict(saved)
    assert train(model, optimizer, range(30, 36)) == pytest.approx([rate] * 6, rel=0.6)
    slack = optimizer.state_dict()["param_groups"][0]["adlr"]["numbers"]["fresh"]["slack"]
    assert slack == (0.2 if drift_kind == "muon" else 0.45)


def test_hooks_run_around_loading(kind):
    saved, seen = trained(kind, 3)[1].state_dict(), []
    _, optimizer = setup(kind)
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict({"inner": saved})
    assert seen == [6]


def test_format_1_in_a_distributed_checkpoint(class_kind, tmp_path):
    saved = torch.load(RELEASED, weights_only=True)[class_kind]
    names, old = list(saved["model"]), saved["optimizer"]
    by_name = {
        "state": {names[key]: state for key, state in old["state"].items()},
        "param_groups": [old["param_groups"][0] | {"params": names}],
    }
    dcp.save({"m": saved["model"], "o": by_name}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    loaded = torch.load(tmp_path / "old.pt", weights_only=True)
    model, optimizer = setup(class_kind, seed=1)
    set_state_dict(model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    train(model, optimizer, range(30, END))
    assert flat(model).equal(resume(class_kind, saved, 30))


def test_a_low_rate_of_format_1_is_not_lifted_to_the_usual_start(drift_class_kind):
    saved = torch.load(RELEASED, weights_only=True)[drift_class_kind]
    saved["optimizer"]["param_groups"][0]["adlr"]["numbers"][0] = 1e-5
    model, optimizer = setup(drift_class_kind)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert max(train(model, optimizer, range(30, 34))) < 1.5e-5


def test_a_model_that_grew_large_has_the_state_that_a_new_optimizer_expects(sampled):
    model, optimizer = setup("adamw")
    for frozen in (True, False):
        model[0].requires_grad_(not frozen)
        train(model, optimizer, 2)
    new = trained("adamw", 1)[1]
    assert [optimizer.state[w]["sample"].shape for w in model.parameters()] == [
        state["sample"].shape for state in new.state.values()
    ]
