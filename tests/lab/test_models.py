import numpy as np
import pytest
import torch
from scipy import ndimage

from adlr.lab.run import methods
from adlr.lab.run.trainer import Trainer
from adlr.lab.settings import Method, Run, Setup
from adlr.lab.task import Task
from adlr.lab.tasks.data.pictures import Labelled
from adlr.lab.tasks.job import Job
from adlr.lab.tasks.models import MODELS
from adlr.lab.tasks.models.lrn import within_channel_lrn
from adlr.lab.tasks.splits import Columns

SETUP = Setup("", "", "paper", 9, 4)


def pictures(*shape):
    torch.manual_seed(0)
    return Labelled(torch.randint(256, (4, *shape), dtype=torch.uint8), torch.arange(4))


def network(name, data):
    return MODELS[name](data.inputs.float().mean(0, keepdim=True), tuple("0123456789"))


def caffe_forward(weights, x, later_pools):
    """One picture through the network, in SciPy and loops."""

    def convolve(x, name):
        maps = [
            sum(ndimage.correlate(*pair, mode="constant") for pair in zip(x, kernels, strict=True))
            for kernels in weights[f"{name}.weight"]
        ]
        return np.array(maps) + weights[f"{name}.bias"][:, None, None]

    def pool(x, how):
        starts = range(0, x.shape[1], 2)
        cells = [[how(x[:, i : i + 3, j : j + 3], (1, 2)) for j in starts] for i in starts]
        return np.array(cells).transpose(2, 0, 1)

    def lrn(x):
        return x / (1 + 5e-5 * ndimage.uniform_filter(x**2, (1, 3, 3), mode="constant")) ** 0.75

    x = lrn(pool(convolve(x, "conv1"), np.max).clip(0))
    x = lrn(pool(convolve(x, "conv2").clip(0), later_pools))
    x = pool(convolve(x, "conv3").clip(0), later_pools)
    return weights["head.weight"] @ x.transpose(1, 2, 0).ravel() + weights["head.bias"]


@pytest.mark.parametrize(("name", "later_pools"), [("paper", np.mean), ("paper-max-pool", np.max)])
def test_the_papers_network_computes_what_caffe_does(name, later_pools):
    data = pictures(3, 32, 32)
    model = network(name, data).double()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)  # large enough for LRN to matter
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    x = data.inputs.numpy().astype(float)
    expected = caffe_forward(weights, x[0] - x.mean(0), later_pools)
    np.testing.assert_allclose(model(data.inputs[:1])[0].detach(), expected, rtol=1e-9)


def test_the_gradient_of_lrn():
    torch.manual_seed(0)
    x = (200 * torch.randn(2, 3, 5, 4, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(within_channel_lrn, x)


def test_the_papers_initial_weights():
    weights = list(network("paper", pictures(3, 32, 32)).parameters())
    assert sum(weight.numel() for weight in weights) == 89_578
    assert [w.std().item() for w in weights[::2]] == pytest.approx(
        [1e-4, 0.01, 0.01, 0.01], rel=0.05
    )
    assert not any(bias.any() for bias in weights[1::2])


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_baselines_double_the_rate_of_three_biases(optimizer):
    model = network("paper", pictures(3, 32, 32))
    plain, doubled = methods.build(Method(optimizer, lr=0.01), model, SETUP).param_groups
    assert (plain["lr"], doubled["lr"]) == (0.01, 0.02)
    assert set(doubled["params"]) == {model.conv1.bias, model.conv2.bias, model.head.bias}


@pytest.mark.parametrize("method", [Method("adam", lr=1e-3), Method("adlr-muon")], ids=str)
def test_l2_is_added_to_the_gradient(method):
    data = pictures(3, 32, 32)
    job = Job.of(Task(lambda: network("paper", data), None, None), {"train": Columns(data)})
    trainer = Trainer(Run(SETUP, method, 0), job, torch.device("cpu"))
    weights = list(trainer.model.parameters())
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.01)
    strengths = [0.004] * 6 + [1.0, 0.0]
    loss = torch.nn.functional.cross_entropy(trainer.model(data.inputs), data.targets)
    loss += sum(
        l2 * weight.square().sum() / 2 for l2, weight in zip(strengths, weights, strict=True)
    )
    expected = torch.autograd.grad(loss, weights)
    trainer.step(data)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 5, 200), (4, 129, 97)])
def test_the_small_network_suits_any_size(shape):
    data = pictures(*shape)
    assert network("small", data)(data.inputs).shape == (4, 10)
