"""What only a real GPU shows. The rest of the path for CUDA runs on the CPU, in the other tests."""

import pytest
import torch
import torch.distributed as dist
from harness import KINDS, backward, batch, flat, held_out, loss_on, network, through_file, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import adlr
from adlr.tensors.buckets import Bucket
from adlr.tensors.reductions import squared_gradient
from adlr.tensors.shards import whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
OPTIONS = {"total_steps": 80, "weight_decay": 0.01}


def on(device, kind, dtype=torch.float32, **options):
    model = network(dtype=dtype).to(device)
    return model, KINDS[kind](model.parameters(), **OPTIONS, **options)


def step_without_waiting(optimizer):
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_matches_the_cpu(model, kind, steps):
    twin, optimizer = on("cpu", kind)
    train(twin, optimizer, steps)
    weights = flat(whole(weight).cpu() for weight in model.parameters())
    torch.testing.assert_close(weights, flat(twin), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
def test_a_step_never_waits_for_the_device(class_kind, average, capturable, sampled):
    model, optimizer = on("cuda", class_kind, average=average, capturable=capturable)
    train(model, optimizer, 1)  # the first step examines the weights
    for step in range(1, 60):
        backward(model, step)
        step_without_waiting(optimizer)
    assert_matches_the_cpu(model, class_kind, 60)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_momentum_is_cut_on_a_steady_slope(kind, capturable):
    torch.manual_seed(0)
    weight, slope = (torch.randn(12, 12, device="cuda") / 4 for _ in range(2))
    optimizer = KINDS[kind]([weight], capturable=capturable, total_steps=1_000)
    for sign in [1] * 140 + [torch.nan, 1, -1]:
        before, weight.grad = weight.clone(), sign * slope
        optimizer.step()
    assert torch.cosine_similarity(weight - before, slope).mean() > 0.7


def test_a_fused_optimizer_is_wrapped_without_waiting():
    model, twin = network().cuda(), network()
    optimizer, plain = (
        adlr.Adaptive(torch.optim.AdamW(net.parameters(), fused=True), total_steps=80)
        for net in (model, twin)
    )
    train(model, optimizer, 1)
    for step in (None, *range(1, 40)):
        backward(model, step or 0, 1.0 if step else torch.nan)
        step_without_waiting(optimizer)
    train(twin, plain, 40)
    torch.testing.assert_close(flat(model).cpu(), flat(twin), rtol=1e-2, atol=1e-3)


def test_a_captured_step_adapts_and_skips(class_kind):
    model, optimizer = on("cuda", class_kind, capturable=True)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_norm_of_a_crowd_of_small_gradients(dtype):
    torch.manual_seed(0)
    shapes = [(8, 700)] * 150 + [(700, 8)] * 70 + [()] * 70 + [(0, 3)] * 70 + [(5, 5)]
    grads = [(300 * torch.randn(shape)).to("cuda", dtype) for shape in shapes]
    squared = squared_gradient(Bucket({}, 0, 0, grads, grads, [], sparse=False))
    assert squared.item() == pytest.approx(flat(grads).double().square().sum().item(), rel=1e-4)


def test_a_compiled_step():
    torch.compiler.reset()
    model, optimizer = on("cuda", "adamw")
    step = torch.compile(optimizer.step, fullgraph=True)
    for index in range(30):
        backward(model, index)
        step()
    assert_matches_the_cpu(model, "adamw", 30)


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")], ids=str)
def test_a_run_moves_between_devices(kind, devices):
    (first, first_optimizer), (model, optimizer) = (on(device, kind) for device in devices)
    train(first, first_optimizer, 10)
    model.load_state_dict(first.state_dict())
    optimizer.load_state_dict(through_file(first_optimizer.state_dict()))
    train(model, optimizer, range(10, 20))
    assert_matches_the_cpu(model, kind, 20)


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids=str)
def test_a_model_that_is_split_over_devices(kind, devices):
    model = network()
    model[:2].to(devices[0])
    model[2:].to(devices[1])
    model[1].register_forward_hook(lambda _, __, output: output.to(devices[1]))
    model.register_forward_hook(lambda _, __, output: output.to(devices[0]))
    train(model, KINDS[kind](model.parameters(), **OPTIONS), 30)
    assert_matches_the_cpu(model, kind, 30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_non_finite_gradient_skips_the_step_whole(kind, dtype):
    (model, optimizer), (twin, twin_optimizer) = (on("cuda", kind, dtype) for _ in range(2))
    train(model, optimizer, 7)
    model[2].weight.grad[3, 5] = torch.nan
    optimizer.step()
    train(model, optimizer, range(7, 12))
    train(twin, twin_optimizer, 12)
    assert flat(model).equal(flat(twin))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_train_as_float32_ones_do(drift_kind, dtype):
    runs = on("cuda", drift_kind, dtype), on("cuda", drift_kind)
    for run in runs:
        train(*run, 80)
    assert held_out(runs[0][0]) == pytest.approx(held_out(runs[1][0]), rel=0.05)


def test_float16_autocast_with_a_scaler_that_overflows(drift_kind):
    (model, optimizer), (twin, twin_optimizer) = (on("cuda", drift_kind) for _ in range(2))
    scaler = torch.amp.GradScaler(init_scale=2.0**22)
    for step in range(80):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_on(model, *batch(step))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, twin_optimizer, 80)
    assert scaler.get_scale() < 2.0**22
    assert held_out(model) == pytest.approx(held_out(twin), rel=0.2)


@pytest.fixture(scope="module")
def nccl_mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


@pytest.mark.parametrize("policy", [OffloadPolicy, CPUOffloadPolicy])
def test_fsdp2_over_nccl(kind, policy, nccl_mesh):
    model = fully_shard(network(), mesh=nccl_mesh, offload_policy=policy())
    optimizer = KINDS[kind](model.parameters(), **OPTIONS)
    for step in range(30):
        optimizer.zero_grad()
        x, y = batch(step)
        (model(x.cuda()) - y.cuda()).square().mean().backward()
        optimizer.step()
    assert_matches_the_cpu(model, kind, 30)
