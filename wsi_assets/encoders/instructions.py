"""Which short number types a device computes natively."""

import torch


def has_bfloat16(device: str) -> bool:
    if torch.device(device).type == "cuda":  # PyTorch's own test asks only of the current GPU.
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
