"""Two real gloo ranks on 127.0.0.1, against one process on the joined batch."""

import os
import subprocess
import sys

import pytest
import ranks
import torch
from harness import DRIFT_KINDS, KINDS, backward, flat, train

import adlr


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([sys.executable, ranks.__file__, r, folder], env=env) for r in "01"]
    try:
        assert [worker.wait(400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    both = [torch.load(folder / f"{rank}.pt") for rank in "01"]
    return lambda *key: [results[key] for results in both]


def run_whole(model, kind):
    return train(model, KINDS[kind](model.parameters(), **ranks.OPTIONS), ranks.STEPS)


def run_flattened(model, kind):
    """FSDP1 shows the optimizer no shapes, so one process is shown none either."""
    vector, rates = flat(model), []
    optimizer = KINDS[kind]([vector], **ranks.OPTIONS)
    for step in range(ranks.STEPS):
        torch.nn.utils.vector_to_parameters(vector, model.parameters())
        backward(model, step)
        vector.grad = flat(weight.grad for weight in model.parameters())
        optimizer.step()
        rates.append(adlr.current_lr(optimizer))
    return rates


def assert_equals_one_process(both, kind, flattened=False):
    model = ranks.model()
    rates = (run_flattened if flattened else run_whole)(model, kind)
    assert both[0]["rates"] == both[1]["rates"]
    assert both[0]["rates"] == pytest.approx(rates, rel=1e-3 if flattened else 1e-6)
    if not flattened:  # FSDP1 pads its shards with zeros, which count as weights
        torch.testing.assert_close(both[1]["weights"], flat(model))


@pytest.mark.parametrize("scenario", ["ddp", "fsdp2", "zero"])
def test_ranks_agree_with_one_process(seen, scenario, kind):
    assert_equals_one_process(seen(scenario, kind), kind)


def test_the_sample_does_not_depend_on_sharding(seen, kind, sampled):
    assert_equals_one_process(seen("fsdp2_sampled", kind), kind)


@pytest.mark.parametrize("checkpoint", ["sharded", "full"])
def test_a_sharded_resume_is_bit_identical(seen, checkpoint, kind):
    last_weights = seen("fsdp2_sampled", kind)[1]
    assert last_weights[checkpoint].equal(last_weights["weights"])


def test_a_nan_on_one_rank_skips_the_step_on_all(seen, kind):
    assert seen("fsdp2_nan_on_one_rank", kind) == [{"moved": False, "skipped": 1}] * 2


@pytest.mark.parametrize("scenario", ["fsdp1", "fsdp1_original"])
def test_fsdp1_with_its_group(seen, scenario, kind):
    if kind in ("muon", "caffe"):
        assert all("use FSDP2" in rank["error"] for rank in seen(scenario, kind))
    else:
        assert_equals_one_process(seen(scenario, kind), kind, flattened=True)


@pytest.mark.parametrize(
    "scenario", ["fsdp1_no_group", "fsdp1_original_no_group", "fsdp1_wrapped_late"]
)
def test_fsdp1_without_its_group_is_refused(seen, scenario, kind):
    assert all("pass shard_group" in rank["error"] for rank in seen(scenario, kind))


@pytest.mark.parametrize(("scenario", "count"), [("ddp", 0), ("fsdp2", 1), ("zero", 1)])
def test_one_small_collective_at_most_but_for_the_sample(seen, scenario, count, kind):
    count += (scenario, kind) == ("fsdp2", "caffe")  # its shards must first agree on their ranges
    for step, sizes in enumerate(seen(scenario, kind)[0]["collectives"], 1):
        measured = step % (1 + step // 25) < (2 if kind == "wrapped" else 1)
        if scenario == "fsdp2" and kind in DRIFT_KINDS and measured:  # the sample comes first
            assert sum(sizes[:-1]) == 2 * len(flat(ranks.model()))
            sizes = sizes[-1:]
        assert len(sizes) == count
        assert sum(sizes) < 200


def test_fsdp1_must_be_told_whether_the_weights_are_trained(seen):
    assert all("pass pretrained=" in rank["error"] for rank in seen("fsdp1_unknown", "adamw"))


def test_fsdp1_resumes_a_large_model_at_its_rate(seen):
    before, after = seen("fsdp1_sampled", "adamw")[0]["rates"]
    left = ranks.STEPS - ranks.MIDWAY  # the annealing goes on
    assert after == pytest.approx(before * left / (left + 1), rel=0.1)


def test_weights_that_are_unfrozen_on_one_rank_alone(seen, kind):
    model = ranks.model()
    rates = ranks.train_and_unfreeze(model, KINDS[kind](model.parameters(), **ranks.OPTIONS))
    for rank in seen("zero_unfrozen", kind):
        assert rank["rates"] == pytest.approx(rates, rel=1e-6)
        torch.testing.assert_close(rank["weights"], flat(model))


@pytest.mark.parametrize(
    ("scenario", "alone"),
    [
        ("zero_averaged_and_extended", {"wrap": lambda params, build: build(params)}),
        ("tensor_parallel", {"parallel": False}),
        ("equal_matrices", {"parallel": False}),
    ],
)
def test_ranks_give_the_result_of_one_process(seen, scenario, alone, kind):
    expected = ranks.SCENARIOS[scenario](kind, **alone)
    for rank in seen(scenario, kind):
        assert rank["rates"] == pytest.approx(expected["rates"], rel=1e-6)
        torch.testing.assert_close(rank["weights"], expected["weights"])


@pytest.mark.parametrize("how", ["fsdp1", "fsdp2", "zero"])
@pytest.mark.parametrize("kind", ["adamw", "wrapped"])
def test_ranks_share_their_validation_loss_and_their_best_weights(seen, how, kind):
    first, second = seen(f"{how}_validated", kind)
    assert (first["rates"], first["losses"]) == (second["rates"], second["losses"])
    assert first["now"].item() == pytest.approx(first["best"]) == first["losses"][1]
    if how != "fsdp1":  # which hides the shapes
        assert first["losses"] == pytest.approx(ranks.validated(kind)["losses"], rel=1e-6)


@pytest.mark.parametrize("module", ["zero.stage_1_and_2", "zero.stage3", "bf16_optimizer"])
def test_a_step_from_within_deepspeed_is_refused(kind, module):
    model = ranks.model()
    backward(model, 0)
    caller = {"__name__": f"deepspeed.runtime.{module}", "optimizer": KINDS[kind](model)}
    with pytest.raises(ValueError, match=r"DeepSpeed .* use FSDP2"):
        exec("optimizer.step()", caller)
