"""Shows the same tensors on the CPU and on a device, for their statistics to be compared."""

import math

import torch
import torch_simple_trace as st


def show_on_both(device):
    torch.manual_seed(0)
    wild = torch.randn(40, 30)
    wild[0, :4] = torch.tensor([math.nan, math.inf, -math.inf, math.nan])
    dtypes = torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2
    tensors = [wild, wild * 1e30, wild * 1e-30, wild > 0, torch.full((2, 2), math.nan)]
    tensors += [wild.to(dtype) for dtype in dtypes]
    tensors += [torch.randint(-99, 99, (9, 9), dtype=d) for d in (torch.int8, torch.int64)]
    tensors += [torch.randn(5, 3, dtype=torch.cfloat), torch.rand(2100, 2100)]
    for tensor in tensors:
        pair = tensor.t().conj(), tensor.to(device).t().conj()
        with st.simple_trace(norms=True, hashes=True, depth=1):
            for either in pair:
                either.detach()
