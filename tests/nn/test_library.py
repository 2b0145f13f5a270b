"""Each module of the library, against timm, torchvision or its paper's formula."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from timm.layers import EcaModule
from timm.layers.coord_attn import CoordAttn
from timm.models import efficientvit_msra, fasternet, ghostnet, starnet, swiftformer
from torch import nn
from torchvision import ops

from detr_yaml.config.modules import library
from detr_yaml.graph.catalogue import BY_USE
from detr_yaml.graph.registry import BUILT_IN
from tests.helpers import built_from, randomised

C = 32


def made(row, channels=C):
    rows = f"imgsz: 16\nbackbone:\n  - [-1, 1, nn.Conv2d, [{channels}, 1]]\n  - [-1, 1, {row}]"
    return randomised(built_from(rows).rows[1]).eval()


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture
def x():
    with torch.no_grad():
        yield torch.randn(2, C, 9, 14)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def cascaded():
    return efficientvit_msra.LocalWindowAttention(C, 16, 4, attn_ratio=0.5, resolution=(9, 14)[0])


@pytest.mark.parametrize(
    ("row", "theirs"),
    [
        ("PConv, []", lambda: fasternet.Partial_conv3(C, 4, "split_cat")),
        ("FasterBlock, [{act: relu}]", lambda: fasternet.MLPBlock(C, 4, 2.0, 0.0, 0.0, nn.ReLU)),
        ("GhostConv, [48, 3, 2, {act: relu, dw: 3}]", lambda: ghostnet.GhostModule(C, 48, 3, stride=2)),
        ("StarBlock, []", lambda: starnet.Block(C)),
        ("SE, [4, true]", lambda: ops.SqueezeExcitation(C, 8)),
        ("ECA, []", lambda: EcaModule(C)),
        ("CoordAtt, [4]", lambda: CoordAttn(C, rd_ratio=1 / 4, bias=True)),
        ("AdditiveAttention, []", lambda: swiftformer.EfficientAdditiveAttention(C, C)),
        ("CascadedGroupAttention, []", cascaded),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_gives_what_a_librarys_layer_gives_from_the_same_values(row, theirs, x):
    ours, theirs, x = made(row), theirs().eval(), x[..., :9]
    by_shape = (sorted(each.state_dict().values(), key=torch.Tensor.size) for each in (ours, theirs))
    for own, other in zip(*by_shape, strict=True):
        other.copy_(own)
    close(ours(x), theirs(x))


@pytest.mark.parametrize(("k", "s"), [(3, 1), (3, 2), (1, 1)])
def test_deform_conv_is_torchvisions(k, s, x):
    ours = made(f"DeformConv, [16, {k}, {s}, false]")
    nn.init.normal_(ours.offset.weight, std=0.1)
    offsets, weights = ours.offset(x).split([2 * k * k, k * k], 1)
    expected = ops.deform_conv2d(x, offsets, ours.conv.weight, ours.conv.bias, s, k // 2, mask=weights.sigmoid())
    close(ours(x), ours.bn(expected))


@pytest.mark.parametrize(
    ("row", "parameters"),
    [
        ("SE, []", 2 * 256**2 // 16),  # Hu et al., equation 5
        ("LKA, []", 256 * (7**2 + 5**2) + 256**2 + 3 * 256),  # Guo et al.'s 84,480 for K = 21, and the biases
        ("CARAFE, []", 256 * 64 + 64 * 3**2 * 100 + 2 * 164),  # Wang et al.'s 74k, and the norms
        ("SimAM, []", 0),
        ("EMA, []", 32 * 32 * 10 + 4 * 32),
        ("HiLo, []", 256 * 3 * 256 + 2 * (128**2 + 128)),
        ("GSConv, [256, 3]", 256 * 128 * 9 + 128 * 25 + 4 * 128),
        ("VoVGSCSP, [256]", 2 * 256 * 128 + 256**2 + 128 * 64 * 10 + 2 * 64 * 25 + 128**2 + 2 * (512 + 256 + 128)),
        ("ConvGLU, []", 3 * 256 * 682 + 9 * 682 + 3 * 682 + 256),
        ("DilatedReparam, [13]", 256 * (13**2 + 25 + 49 + 3 * 9 + 2 * 6)),
        ("WTConv, [5, 3]", 256 * (27 + 3 * 4 * 26)),
        ("HWD, [256]", 4 * 256**2 + 512),
    ],
)
def test_its_parameters_are_those_of_its_papers_formula(row, parameters):
    assert count(made(row, 256)) == parameters


def test_gsconv_and_the_slim_neck(x):
    conv = made("GSConv, [16, 3]")
    both = torch.cat([conv.cv1(x), conv.cv2(conv.cv1(x))], 1)
    close(conv(x), torch.cat([both[:, ::2], both[:, 1::2]], 1))
    neck = made("VoVGSCSP, [16]")
    first, second, shortcut, _ = neck.gsb[0].children()
    close(neck(x), neck.cv3(torch.cat([neck.cv2(x), second(first(neck.cv1(x))) + shortcut(neck.cv1(x))], 1)))


def test_the_gates_written_as_rows(x):
    local, dilated, mixing, _ = (lka := made("LKA, []")).children()
    close(lka(x), x * mixing(dilated(local(x))))
    gate, value = (glu := made("ConvGLU, [2, true]")).fc1(x).chunk(2, 1)
    close(glu(x), x + glu.fc2(F.gelu(glu.dwconv(gate)) * value))


def test_simam_is_the_inverse_of_the_least_energy(x):
    mean, variance = x.mean((2, 3), keepdim=True), x.var((2, 3), keepdim=True)
    energy = 4 * (variance + 1e-4) / ((x - mean) ** 2 + 2 * variance + 2e-4)
    close(made("SimAM, []")(x), x * (1 / energy).sigmoid())


def test_ema_group_by_group(x):
    ours, expected = made("EMA, [4]"), []
    for group in x.chunk(4, 1):
        gates = (ours.conv1x1(group.mean(axis, keepdim=True)).sigmoid() for axis in (2, 3))
        first, second = ours.gn(group * next(gates) * next(gates)), ours.conv3x3(group)
        pairs = ((first, second), (second, first))
        agreement = sum(torch.einsum("bc,bchw->bhw", a.mean((2, 3)).softmax(1), b) for a, b in pairs)
        expected.append(group * agreement.sigmoid()[:, None])
    close(ours(x), torch.cat(expected, 1))


def test_dilated_branches_deploy_as_one_kernel(x):
    for size in range(5, 18, 2):
        ours = made(f"DilatedReparam, [{size}]")
        close(ours.fuse()(x), ours(x))


FILTERS = torch.tensor([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]).view(4, 1, 2, 2) / 2


def bands_of(x):
    """By the papers' filters, as (B, 4 C, H / 2, W / 2)."""
    x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    return F.conv2d(x.flatten(0, 1)[:, None], FILTERS, stride=2).unflatten(0, x.shape[:2]).transpose(1, 2).flatten(1, 2)


def from_bands(bands):
    each = bands.unflatten(1, (4, -1)).transpose(1, 2).flatten(0, 1)
    return F.conv_transpose2d(each, FILTERS, stride=2)[:, 0].unflatten(0, (len(bands), -1))


def test_wavelets(x):
    down = made("HWD, [16]")
    close(down(x), down.conv(bands_of(x)))
    ours, first = made("WTConv, [3, 2]"), bands_of(x)
    outer, inner = (
        conv(bands) * scale[:, None, None]
        for conv, scale, bands in zip(ours.band_convs, ours.band_scales, (first, bands_of(first[:, :C])))
    )
    outer[:, :C] += from_bands(inner)[..., :5, :7]
    close(ours(x), ours.conv(x) * ours.scale[:, None, None] + from_bands(outer)[..., :9, :])


def test_carafe_cell_by_cell(x):
    ours = made("CARAFE, [3, 3]")
    kernels, padded, found = F.pixel_shuffle(ours.enc(ours.comp(x)), 2).softmax(1), F.pad(x, [1] * 4), ours(x)
    for i, j in itertools.product((0, 5, 17), (0, 12, 27)):
        near = padded[..., i // 2 : i // 2 + 3, j // 2 : j // 2 + 3].flatten(2)
        close(found[..., i, j], (near * kernels[:, None, :, i, j]).sum(2))


def attention(query, key, value, heads, visible=True):
    q, k, v = (each.flatten(2).unflatten(1, (heads, -1)) for each in (query, key, value))
    scores = (q.mT @ k / q.shape[2] ** 0.5).masked_fill(~torch.as_tensor(visible), -torch.inf)
    return (v @ scores.softmax(3).mT).reshape(query.shape)


def on_cells(linear, x):
    return linear(x.movedim(1, -1)).movedim(-1, 1)


def test_hilo_by_masks(x):
    ours, x = made("HiLo, [4, 2, 0.25]"), x[..., :8, :]
    window = (torch.arange(8)[:, None] // 2 * 7 + torch.arange(14) // 2).flatten()
    high = attention(*on_cells(ours.h_qkv, x).chunk(3, 1), 3, window[:, None] == window)
    low = attention(on_cells(ours.l_q, x), *on_cells(ours.l_kv, F.avg_pool2d(x, 2)).chunk(2, 1), 1)
    close(ours(x), torch.cat([on_cells(ours.h_proj, high), on_cells(ours.l_proj, low)], 1))


def test_deformable_attention_reads_keys_where_its_offsets_point(x):
    ours = made("DeformableAttention, [4]")
    ours.offset.register_forward_hook(lambda *call: torch.atanh(torch.tensor([0.5, 0.0])).expand_as(call[2]))
    below, query = F.pad(x[:, :, 1:], (0, 0, 0, 1)), ours.proj_q(x)
    close(ours(x), ours.proj_out(attention(query, ours.proj_k(below), ours.proj_v(below), 4) + ours.position(query)))


def test_scale_sequence_is_a_3d_convolution_and_pool(x):
    ours, maps = randomised(BUILT_IN["ScaleSequence"]([C, C], 8)).eval(), [x[:, :, :8], x[:, :, :4, :7]]
    levels = [ours.project[0](maps[0]), F.interpolate(ours.project[1](maps[1]), scale_factor=2)]
    mixed = F.conv3d(torch.stack(levels, 2), ours.conv.weight[..., None], ours.conv.bias)
    normed = F.batch_norm(mixed, ours.bn.running_mean, ours.bn.running_var, ours.bn.weight, ours.bn.bias)
    close(ours(maps), F.max_pool3d(F.leaky_relu(normed, 0.1), (2, 1, 1))[:, :, 0])


def test_omni_kernel_by_torchs_fft(x):
    ours = made("OmniKernel, [7]")
    ours.alpha.normal_()
    y = F.gelu(ours.in_conv(x))
    gated = torch.fft.ifft2(ours.spectrum_gate(y.mean((2, 3), keepdim=True)) * torch.fft.fft2(y)).abs()
    gated = ours.channel_gate(gated.mean((2, 3), keepdim=True)) * gated
    filtered = torch.fft.ifft2(ours.filter(gated) * torch.fft.fft2(ours.signal(gated))).abs()
    total = x + filtered * ours.alpha[:, None, None] + gated * ours.beta[:, None, None]
    close(ours(x), ours.out_conv((total + sum(kernel(y) for kernel in ours.kernels)).relu()))


def test_every_module_is_listed_once_under_its_use():
    assert sorted(" ".join(BY_USE.values()).split()) == sorted([*BUILT_IN, *library()])
