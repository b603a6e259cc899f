"""The global random streams that a model or a loss may draw from."""

import random
from typing import Any

import numpy as np
import torch


def seed(number: int) -> None:
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(number)


def state(device: torch.device) -> dict[str, Any]:
    """In types that `weights_only=True` loads."""
    numpy: Any = np.random.get_state()
    streams = {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
    }
    if device.type != "cpu":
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
