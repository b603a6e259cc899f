"""What a device does quickly, and what a step may do on it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def has_fast_bfloat16(device: torch.device) -> bool:
    """Elsewhere bfloat16 is emulated, and many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    return device.type == "cpu" and _cpu_has_bfloat16()


def _cpu_has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def can_read(device: torch.device) -> bool:
    """Whether a value can come to the host without holding anything up."""
    return device.type != "cuda" and not torch.compiler.is_compiling()


def is_recorded(device: torch.device) -> bool:
    """Whether this step is being compiled or captured, to be replayed without Python."""
    return torch.compiler.is_compiling() or (device.type == "cuda" and is_capturing())


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Delivery:
    """Numbers on their way from a GPU to a function on the host, which goes on meanwhile."""

    def __init__(self, numbers: Tensor, receiver: Callable[[list[float]], None]) -> None:
        self._receiver, self._arrival = receiver, None
        self._copy = torch.empty_like(numbers, device="cpu", pin_memory=numbers.is_cuda)
        self._copy.copy_(numbers, non_blocking=True)
        if numbers.is_cuda:
            self._arrival = torch.cuda.current_stream(numbers.device).record_event()

    def receive(self) -> None:
        if self._arrival:
            self._arrival.synchronize()
        self._receiver(self._copy.tolist())


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Under autocast, the products of a step would lose precision or overflow."""
    # torch 2.11 cannot trace the question, and compiles only for devices that have autocast.
    available = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device.type)
    if available and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
