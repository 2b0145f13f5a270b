"""Each fast form against its oracle. The Triton kernels run in its interpreter."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from detr_yaml.kernels import winograd, winograd_training
from detr_yaml.kernels.pooling import max_pool
from detr_yaml.kernels.sampling_cpu import sample_by_gather
from detr_yaml.losses.matcher import assign
from detr_yaml.nn import Conv
from detr_yaml.nn.deformable import point_levels, sample_by_grid, sample_by_index
from detr_yaml.nn.folding import pack
from tests.helpers import randomised

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def sample_in_triton(*arguments):
    from detr_yaml.kernels.sampling import sample

    return sample(*arguments)


SAMPLERS = [sample_by_gather, sample_by_index, pytest.param(sample_in_triton, marks=needs_triton)]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("points", "depth"), [((4, 4, 4), 8), ((3, 1, 2), 6)])
def test_sampling(sampler, points, depth):
    shapes = ((6, 9), (3, 5), (1, 1))
    values = torch.randn(2, 70, 2, depth, requires_grad=True)
    locations = torch.rand(2, 3, 2, sum(points), 2) * 1.6 - 0.3  # many fall outside
    locations[0, 0, 0, :2] = torch.tensor([[1e12, 0.5], [0.5, -1e12]])
    inputs = values, locations.requires_grad_(), torch.rand(2, 3, 2, sum(points), requires_grad=True)
    expected, found = (
        sample_by_grid(values.flatten(2), *inputs[1:], shapes, points),
        sampler(*inputs, point_levels(values, shapes, points)),
    )
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (found, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampling_survives_nan(sampler):
    values, locations = torch.randn(1, 4, 1, 4, requires_grad=True), torch.full((1, 2, 1, 1, 2), 0.5)
    locations[0, 0] = torch.nan
    found = sampler(values, locations, torch.ones(1, 2, 1, 1), point_levels(values, ((2, 2),), (1,)))
    found.sum().backward()
    torch.testing.assert_close(found[0, 1], values[0, :, 0].mean(0))


@needs_triton
@pytest.mark.parametrize("kind", ["random", "ties", "constant", "nan"])
def test_assignment(kind):
    counts, queries = torch.tensor([5, 0, 9, 13, 1]), 9  # an empty image, a full one, and more boxes than queries
    cost = {
        "random": torch.randn(2, 5, 13, queries),
        "ties": torch.randint(3, (2, 5, 13, queries)).float(),
        "constant": torch.ones(1, 5, 13, queries),
        "nan": torch.full((1, 5, 13, queries), torch.nan),
    }[kind]
    mask = torch.arange(13) < counts[:, None]
    found, expected = assign(cost, mask, triton=True), assign(cost, mask)

    def total(assigned):
        return (cost.nan_to_num().gather(3, assigned.clamp(min=0)[..., None])[..., 0] * (assigned >= 0)).sum(2)

    torch.testing.assert_close(total(found), total(expected))
    assert (found[:, ~mask] == -1).all()
    for assigned, count in zip(found.flatten(0, 1), counts.repeat(2)):
        assert len(assigned[assigned >= 0].unique()) == (assigned >= 0).sum() == min(count, queries)
    assert kind != "random" or torch.equal(found, expected)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from detr_yaml.kernels.assignment import assignment_kernel
from detr_yaml.kernels.sampling import sampling_kernel

jobs = [(assignment_kernel, "*fp32 *i64 *i64 i32 i32 i32", {"LANES": 512}, 1)]
for backward in (False, True):
    sizes = dict(HEADS=8, POINTS=12, DEPTH=32, POINT_LANES=16, DEPTH_LANES=32, BACKWARD=backward)
    jobs.append((sampling_kernel, "*bf16 *fp32 *fp32 *i32 *bf16 *fp32 *fp32 *fp32 i32 i32", sizes, 2))
for capability in (80, 90):
    for kernel, types, constants, warps in jobs:
        signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants)))
        built = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32), {"num_warps": warps})
        print(len(built.asm["cubin"]) > 0)
"""


@needs_triton
def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 6, done.stderr


@pytest.mark.parametrize(("batch", "size"), [(1, (14, 14)), (2, (23, 17)), (1, (90, 131))])
@pytest.mark.parametrize("act", ["silu", "scaled_relu", False])
@torch.no_grad()
def test_winograd_is_the_convolution(batch, size, act):
    layer, x = randomised(Conv(64, 96, 3, act=act)).eval(), torch.randn(batch, 64, *size)
    fused = layer.fuse()
    pack(fused)
    assert winograd.suits(fused.conv) and winograd.repays(x)
    torch.testing.assert_close(fused(x), layer(x), atol=3e-5, rtol=0)


@pytest.mark.parametrize(("batch", "size"), [(5, (14, 14)), (37, (13, 9)), (2, (90, 131))])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd_has_the_convolutions_gradients(batch, size, bias):
    layer, x = winograd_training.Conv2d(64, 96, 3, padding=1, bias=bias), torch.randn(batch, 64, *size)
    inputs, gradient = (x.requires_grad_(), *layer.parameters()), torch.randn(batch, 96, *size)
    outputs = layer(x), torch.nn.Conv2d.forward(layer, x)
    assert not torch.equal(*outputs)
    for found, expected in zip(*((y, *torch.autograd.grad(y, inputs, gradient)) for y in outputs)):
        assert (found - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize("geometry", [(3, 2, 1), (2, 1, 0), (2, 2, 0), (5, 1, 2)])
@pytest.mark.parametrize("size", [(2, 3), (8, 9)])
def test_pooling_by_maxima(geometry, size):
    x = torch.randn(2, 3, *size)
    assert torch.equal(max_pool(x, *geometry), torch.nn.functional.max_pool2d(x, *geometry))


@pytest.mark.parametrize("scale", [1.3, -0.7, 0.0])
@torch.no_grad()
def test_a_scaled_relu_folds_whatever_its_sign(scale):
    layer, x = randomised(Conv(4, 4, 3, act="scaled_relu")).eval(), torch.randn(1, 4, 5, 5)
    layer.act.scale.fill_(scale)
    torch.testing.assert_close(layer.fuse()(x), layer(x))
