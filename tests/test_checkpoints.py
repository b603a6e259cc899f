import pickle
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import KINDS, assert_same_state, flat, network, setup, through_file, train, trained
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
    expected = {kind: flat(trained(kind, END, **OPTIONS)[0]) for kind in KINDS}
    results = torch.load(path)
    assert len(results) == len(KINDS) * len(POINTS)
    for (kind, step), weights in results.items():
        assert weights.equal(expected[kind]), (kind, step)


@pytest.mark.parametrize("step", POINTS)
@pytest.mark.parametrize("clone", [deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_on_alone(kind, step, clone):
    original = trained(kind, step, **OPTIONS)
    twin = clone(original)
    for model, optimizer in (original, twin):
        train(model, optimizer, range(step, END))
    assert flat(twin[0]).equal(flat(original[0]))


@pytest.mark.parametrize("step", [0, 1, 61])
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint(kind, step, flatten, tmp_path):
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
    assert flat(model).equal(flat(trained(kind, END, **OPTIONS)[0]))


def test_loading_shares_no_memory(kind):
    source = trained(kind, 10)[1].state_dict()
    untouched = deepcopy(source)
    model, optimizer = setup(kind)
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
        yield trained(other, 3)[1].state_dict(), "this state is from AdLR"
    yield torch.optim.AdamW(network().parameters()).state_dict(), "not saved by an adlr"
    for model in (network(width=7), network().append(torch.nn.Linear(1, 1))):
        optimizer = KINDS[kind](model.parameters())
        train(model, optimizer, 3)
        yield optimizer.state_dict(), "another model"
    future = trained(kind, 3)[1].state_dict()
    future["param_groups"][0]["adlr"]["format"] = 2
    yield future, "format 2.*upgrade"


def test_a_foreign_state_is_refused_and_changes_nothing(kind):
    _, optimizer = trained(kind, 10)
    before = deepcopy(optimizer.state_dict())
    for state, message in foreign_states(kind):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_same_state(optimizer.state_dict(), before)


def test_format_1_loads_whole_and_trains_on(kind):
    """`format_1.pt` holds `checkpoint(kind, 30, average=True, **OPTIONS)`. Never write it again."""
    saved = torch.load(RELEASED, weights_only=True)[kind]
    model, optimizer = setup(kind, seed=1)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_same_state(optimizer.state_dict(), saved["optimizer"])
    assert adlr.diagnostics(optimizer) == saved["diagnostics"]
    assert train(model, optimizer, range(30, 34)) == pytest.approx(saved["next_rates"], rel=1e-3)


def test_hooks_run_around_loading(kind):
    saved, seen = trained(kind, 3)[1].state_dict(), []
    _, optimizer = setup(kind)
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict({"inner": saved})
    assert seen == [6]
