"""Where a model runs, and in what precision its matrix products are done."""

from dataclasses import dataclass

import torch

from disco_py.errors import DiscoError, suggest


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """Of matrix products. Weights, gradients and sums are always float32."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    """CUDA, else MPS, else the CPU; in bfloat16 if the device computes it natively."""
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = (["cuda", *available] if available and torch.cuda.is_available() else []) + (
        ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    )
    if device != "auto" and device not in available:
        raise DiscoError(f'There is no device "{device}" here. {suggest(device, available)}')
    chosen = torch.device(available[0] if device == "auto" else device)
    fast = precision == "auto" and _has_bfloat16(chosen)
    return Hardware(chosen, torch.bfloat16 if fast else torch.float32)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also says yes where it only emulates bfloat16, which is slower than float32.
    native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    return native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
