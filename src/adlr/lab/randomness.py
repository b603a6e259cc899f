"""The global random streams that a model, a loss or a dataset may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def seed(*numbers: int, device: torch.device = CPU) -> None:
    """Several numbers, such as a seed and an epoch, are mixed into one."""
    number = numbers[0] if len(numbers) == 1 else hash(numbers) % 2**32
    torchs = torch.default_generator if device == CPU else torch
    for seed_one in (random.seed, np.random.seed, torchs.manual_seed):
        seed_one(number)


@contextmanager
def apart(*numbers: int, device: torch.device = CPU) -> Iterator[None]:
    """What the block draws comes from this seed, and leaves the streams as they were."""
    before = state(device)
    seed(*numbers, device=device)
    try:
        yield
    finally:
        restore(before, device)


def state(device: torch.device) -> dict[str, Any]:
    """In types that `weights_only=True` loads."""
    numpy: Any = np.random.get_state()
    streams = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    streams["numpy"] = (numpy[0], numpy[1].tolist(), *numpy[2:])
    if device != CPU:
        streams[device.type] = torch.get_device_module(device).get_rng_state(device)
    return streams


def restore(streams: dict[str, Any], device: torch.device) -> None:
    """Those that the checkpoint has: it may come from another kind of device."""
    setters: dict[str, Any] = {
        device.type: lambda saved: torch.get_device_module(device).set_rng_state(saved, device),
        "cpu": torch.set_rng_state,
        "python": random.setstate,
        "numpy": np.random.set_state,
    }
    for name in setters.keys() & streams.keys():
        setters[name](streams[name])
