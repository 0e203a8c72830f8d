"""A product with a weight, forward and backward, by a kernel that is handed nothing but the weight's address."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _multiply(left, right, result, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(
        result + offsets, tl.load(left + offsets, mask=inside) * tl.load(right + offsets, mask=inside), mask=inside
    )


def multiply(left, right):
    result = torch.empty_like(right)
    _multiply[(triton.cdiv(result.numel(), BLOCK),)](left.contiguous(), right, result, result.numel(), BLOCK=BLOCK)
    return result


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return multiply(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        return multiply(gradient, *ctx.saved_tensors), None


class Scale(torch.nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return Product.apply(x, self.weight)
