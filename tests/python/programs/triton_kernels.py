"""Launches a hand-written Triton kernel on the device that the argument names."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def put(pointer, values, mask):
    tl.store(pointer, values, mask=mask)


@triton.jit
def log_and_double(out, x, total, spare, size, WITH_SPARE: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    mask = offsets < size
    put(out + offsets, tl.log(tl.load(x + offsets, mask=mask, other=1)), mask)
    tl.store(total, tl.load(total) * 2)
    if WITH_SPARE:
        tl.store(spare, 0.0)


def launch(x):
    out, spare = torch.empty_like(x), torch.empty_like(x)
    total = torch.ones(1).to(x.device)
    log_and_double[(1,)](out, x, total, spare, 3, WITH_SPARE=False, BLOCK=4)  # the launch
    return out


if __name__ == "__main__":
    launch(torch.tensor([-1.0, 2, 3], device=sys.argv[1])).sum().item()
