"""The layers for sequences, fields and graphs, and their losses, against PyTorch's in float64."""

import itertools
from functools import singledispatch

import numpy as np
import pytest
import torch
from support.closeness import assert_close
from support.scientific_layers import CASES, case, mask, noise
from torch.nn import functional as F

import distnet as dn
from distnet.core.arrays import like_batch, members
from distnet.layers.convolution import Convolution, TransposedConvolution
from distnet.layers.pooling import Pool, Upsample
from distnet.layers.recurrent import Recurrent


@singledispatch
def reference(layer, weights, *inputs):
    raise NotImplementedError(layer)


def by_axes(inputs):
    found = {each.ndim: each for each in inputs}
    return found.get(3), found.get(2)


def linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"].T, weights.get(f"{name}.bias"))


def rotated(x, period):
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(x.shape[-2]), period ** -(torch.arange(half).double() / half))
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


@reference.register(dn.Attention)
def attention(layer, weights, x, *others):
    source, is_real = by_axes(others)
    source = x if source is None else source
    queries, keys, values = (
        linear(weights, name, given).unflatten(-1, (layer.heads, -1)).transpose(1, 2)
        for name, given in (("query", x), ("key", source), ("value", source))
    )
    if layer.rotary:
        queries, keys = rotated(queries, layer.period), rotated(keys, layer.period)
    is_seen = torch.ones(x.shape[1], source.shape[1], dtype=bool)
    is_seen = is_seen.tril() if layer.causal else is_seen
    is_seen = is_seen if is_real is None else is_seen & is_real[:, None, None]
    attended = F.scaled_dot_product_attention(queries, keys, values, is_seen)
    return linear(weights, "output", attended.transpose(1, 2).flatten(2))


@reference.register(dn.TransformerBlock)
def _(layer, weights, x, *others):
    def norm(name, x):
        given = [weights[key] for key in (f"{name}.weight", f"{name}.bias") if key in weights]
        return (F.layer_norm if layer.norm == "layer" else F.rms_norm)(x, [layer.size], *given, eps=layer.epsilon)

    x = x + attention(layer, weights, norm("attention_norm", x), *others)
    hidden = linear(weights, "expand", norm("network_norm", x))
    return x + linear(weights, "contract", F.gelu(hidden, approximate="tanh" if layer.approximate_gelu else "none"))


@reference.register(Recurrent)
def _(layer, weights, x, *others):
    peer = getattr(torch.nn, type(layer).__name__)(layer.inputs, layer.size, bidirectional=layer.bidirectional)
    named, (state, is_real), is_lstm = {}, by_axes(others), isinstance(layer, dn.LSTM)
    for prefix, suffix in [("", "l0"), ("reverse.", "l0_reverse")][: 1 + layer.bidirectional]:
        bias, last = weights[f"{prefix}bias"], weights.get(f"{prefix}recurrent_bias", torch.zeros(0).double())
        named[f"weight_ih_{suffix}"], named[f"bias_ih_{suffix}"] = weights[f"{prefix}weight"].T, bias
        named[f"weight_hh_{suffix}"] = weights[f"{prefix}recurrent"].T
        named[f"bias_hh_{suffix}"] = F.pad(last, (len(bias) - len(last), 0))
    if state is not None:
        state = state.transpose(0, 1)
        state = (state[::2], state[1::2]) if is_lstm else state
    lengths = [x.shape[1]] * len(x) if is_real is None else is_real.sum(1)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    outputs, state = torch.func.functional_call(peer.double(), named, (packed, state))
    outputs = torch.nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True, total_length=x.shape[1])[0]
    state = torch.stack(state, 1).flatten(0, 1) if is_lstm else state
    return (outputs, state.transpose(0, 1)) if layer.return_state else outputs


@reference.register(dn.SpectralConv)
def _(layer, weights, x):
    axes, weight = tuple(range(1, x.ndim - 1)), torch.complex(*weights["weight"].unbind(-2))
    spectrum = torch.fft.rfftn(x, dim=axes)
    mixed = spectrum.new_zeros(*spectrum.shape[:-1], layer.out_channels)
    for corner in itertools.product(*((slice(m), slice(-m, None)) for m in layer.modes[:-1]), [slice(layer.modes[-1])]):
        mixed[:, *corner] = torch.einsum("b...i,...io->b...o", spectrum[:, *corner], weight[corner])
    return torch.fft.irfftn(mixed, x.shape[1:-1], axes)


def channels_first(function, x, *arguments, **settings):
    return function(x.movedim(-1, 1), *arguments, **settings).movedim(1, -1)


def padded(x, margins, modes):
    for axis, mode in enumerate([modes] * len(margins) if isinstance(modes, str) else modes):
        widths = [width for each in reversed(range(len(margins))) for width in np.multiply(margins[each], each == axis)]
        x = channels_first(F.pad, x, widths, mode.replace("zeros", "constant"))
    return x


@reference.register(Convolution)
def _(layer, weights, x):
    is_causal, reach = layer.padding == "causal", (layer.kernel_size[0] - 1) * layer.dilation[0]
    x = padded(x, [(reach, 0)] if is_causal else [(width, width) for width in layer.padding], layer.padding_mode)
    settings = weights["bias"], layer.stride, 0, layer.dilation, layer.groups
    return channels_first(getattr(F, f"conv{layer.axes}d"), x, weights["weight"].movedim((-1, -2), (0, 1)), *settings)


@reference.register(TransposedConvolution)
def _(layer, weights, x):
    weight = torch.cat(weights["weight"].movedim((-2, -1), (0, 1)).chunk(layer.groups, 1))
    padding = {"valid": 0, "same": (layer.kernel_size[0] - layer.stride[0]) // 2}.get(layer.padding, layer.padding)
    settings = weights["bias"], layer.stride, padding, layer.output_padding, layer.groups, layer.dilation
    return channels_first(getattr(F, f"conv_transpose{layer.axes}d"), x, weight, *settings)


@reference.register(Pool)
def _(layer, weights, x):
    pool = F.max_pool3d if layer.takes_largest else F.avg_pool3d
    return channels_first(pool, x, layer.size, layer.stride, 0 if layer.padding == "valid" else layer.padding)


@reference.register(dn.SinusoidalPositions)
def _(layer, weights, x):
    steps, channels = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[2]).double()
    angles = steps / layer.period ** (channels // 2 * 2 / x.shape[2])
    return x + torch.where(channels % 2 == 0, angles.sin(), angles.cos())


@reference.register(dn.MessagePassing)
def _(layer, weights, nodes, edges, *features):
    def one_graph(nodes, edges, *features):
        is_real = edges[:, 0] >= 0
        senders, receivers = edges[is_real].T
        given = torch.cat([nodes[senders], nodes[receivers], *(each[is_real] for each in features)], -1)
        messages = linear(weights, "message.0", given).tanh()
        places = receivers[:, None].expand_as(messages)
        return messages.new_zeros(len(nodes), 4).scatter_reduce(
            0, places, messages, layer.aggregate, include_self=False
        )

    return torch.stack(list(map(one_graph, nodes, edges, *features, strict=True)))


@reference.register(dn.Graph)
def _(layer, weights, a, b):
    waves = (2 * a[..., 1:]).sin() / (1 + b[:, None, ::2].abs() ** 1.5) - torch.tensor([0.5, 2]) * a.flip(1)[..., :2]
    return (1 - waves).mean(1) * (-b[:, :2]).clamp(min=0.1) + a[:, -1].sum(-1, keepdim=True)


for kind, function in {
    Upsample: lambda layer, weights, x: channels_first(F.interpolate, x, scale_factor=layer.size),
    dn.Pad: lambda layer, weights, x: padded(x, layer.margins, layer.mode),
    dn.RMSNorm: lambda layer, weights, x: F.rms_norm(x, [layer.channels], weights["weight"], layer.epsilon),
    dn.GroupNorm: lambda layer, weights, x: channels_first(F.group_norm, x, layer.groups, **weights),
    dn.GELU: lambda layer, weights, x: F.gelu(x, approximate="tanh"),
    dn.LearnedPositions: lambda layer, weights, x: x + F.embedding(torch.arange(x.shape[1]), weights["weight"]),
    dn.Unstandardize: lambda layer, weights, x: x * torch.tensor([0.5, 2, 3, 1]) + torch.tensor([1, -2, 3, 0]),
}.items():
    reference.register(kind, function)


def tensor(array):
    return torch.tensor(array, requires_grad=array.dtype.kind == "f")


LARGE = {
    "causal attention in stages of blocks": case(dn.Attention, 4, 2, causal=True, on=(noise(601, 4), mask(601))),
    "causal attention to a shorter source": case(dn.Attention, 4, 2, causal=True, on=(noise(300, 4), noise(140, 4))),
    "wide Conv3D": case(dn.Conv3D, 17, 33, 3, padding=1, on=noise(7, 8, 9, 17)),
    "wide ConvTranspose2D": case(dn.ConvTranspose2D, 64, 32, 3, padding=1, on=noise(16, 18, 64)),
    "Fourier layer on an odd grid": case(dn.SpectralConv, 9, 17, (5, 7), on=noise(21, 13, 9)),
}


@pytest.mark.parametrize("name", CASES | LARGE)
def test_values_and_gradients(name):
    layer, x = (CASES | LARGE)[name].model(), (CASES | LARGE)[name].batch()
    weights, inputs = {key: tensor(array) for key, array in layer.parameters.items()}, [*map(tensor, members(x))]
    output, expected = layer.output(x), members(reference(layer, weights, *inputs))
    for found, wanted in zip(members(output), expected, strict=True):
        assert_close(found, wanted.detach())
    seeds = [np.random.default_rng(3).normal(size=each.shape) for each in expected]
    torch.autograd.backward(expected, [*map(torch.tensor, seeds)])
    by_input, by_name = layer.gradients(x, like_batch(output, seeds))
    for found, source in zip(members(by_input), inputs, strict=True):
        assert_close(found.astype(float), source.grad if source.requires_grad else np.zeros(source.shape))
    for key, found in by_name.items():
        assert_close(found, weights[key].grad, name=key, floor=1)


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.1}, {"class_weights": [1.0, 2.0, 0.5]}], ids=str)
@pytest.mark.parametrize("label", [-100, 0])
def test_an_ignored_label(label, settings):
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(4, 5, 3)), random.choice([label, 1, 2], (4, 5))
    cost, given = dn.Cost(dn.Identity(), dn.CrossEntropy(ignored_label=label, **settings)), tensor(logits)
    weight = torch.tensor(settings.get("class_weights", [1.0] * 3)).double()
    expected = F.cross_entropy(
        given.mT, tensor(labels), weight, ignore_index=label, label_smoothing=settings.get("label_smoothing", 0)
    )
    assert cost.cost_for_estimate(logits, labels) == pytest.approx(expected.item(), rel=1e-12)
    assert_close(cost.gradient_for_estimate(logits, labels), torch.autograd.grad(expected, given)[0])


def test_the_gaussian_likelihood():
    random = np.random.default_rng(0)
    estimate, target = random.normal(size=(4, 5, 6)), random.normal(size=(4, 5, 3))
    cost, given = dn.Cost(dn.Identity(), dn.GaussianLikelihood()), tensor(estimate)
    expected = F.gaussian_nll_loss(given[..., :3], torch.tensor(target), given[..., 3:].exp(), full=True)
    assert cost.cost_for_estimate(estimate, target) == pytest.approx(expected.item(), rel=1e-12)
    assert_close(cost.gradient_for_estimate(estimate, target), torch.autograd.grad(expected, given)[0])
