"""What the processor does quickly."""

import torch

_CPU_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def has_fast_bfloat16(device: torch.device) -> bool:
    """Elsewhere bfloat16 is emulated, and many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    return device.type == "cpu" and _CPU_BFLOAT16
