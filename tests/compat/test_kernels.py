"""Each Triton kernel against its PyTorch reference in fp32. With no GPU, Triton interprets them."""

import pytest
import torch
import torch.nn.functional as F

from mcore_compat.kernels import linear, log_probs
from mcore_compat.kernels.add_norm import add_norm
from mcore_compat.kernels.cache_write import Placement, rotate_starts, write_gqa, write_mla
from mcore_compat.kernels.experts import ExpertWeights, grouped_linear, mix_experts
from mcore_compat.kernels.flash import CausalAttention, Segments
from mcore_compat.kernels.gated_linear import gated_linear
from mcore_compat.kernels.heads import split_heads
from mcore_compat.kernels.logits import logit_grads, part_stats
from mcore_compat.kernels.paged_attention import PAGE, Bundles, Pages, bundle_size, paged_attention
from mcore_compat.kernels.pointwise import rms_norm, swiglu
from mcore_compat.kernels.rope import rope
from mcore_compat.kernels.sampling import draw, lowest_kept, nucleus_floor
from mcore_compat.kernels.varlen import varlen_attention
from support.kernels import check, fp32

pytestmark = pytest.mark.usefixtures("on_device")


def placement(tokens, half, slots):
    angles = torch.randn(tokens, half) * 3
    return Placement(angles.cos(), angles.sin(), torch.randperm(slots)[:tokens])


@pytest.mark.parametrize("width", [40, 1024, 2560])
@pytest.mark.parametrize(("adds", "centered"), [(False, False), (True, False), (True, True)])
def test_rms_norm(width, adds, centered, dtype):
    x, weight = torch.randn(3, width, dtype=dtype), torch.randn(width, dtype=dtype)
    add = torch.randn_like(x) if adds else None
    x32, weight32, add32 = fp32(x, weight, add)
    expected = rms_norm.reference(x32, weight32, 0.1, add32, centered)
    check(rms_norm.triton(x, weight, 0.1, add, centered), expected)
    check(x, x32)


@pytest.mark.parametrize(
    ("rows", "outputs", "width"), [(1, 24, 3700), (9, 2050, 1100), (32, 4100, 20), (8, 1024, 1024)]
)
@pytest.mark.parametrize(("biased", "gated"), [(False, False), (True, True)])
def test_linear_on_few_rows(rows, outputs, width, biased, gated, dtype):
    x, weight = torch.randn(rows, width, dtype=dtype), torch.randn(outputs, width, dtype=dtype)
    inputs = x, weight * width**-0.5, torch.randn(outputs, dtype=dtype) if biased else None
    expected = F.linear(*fp32(*inputs))
    check(linear.launch(*inputs, gated), swiglu.reference(expected) if gated else expected)


@pytest.mark.gpu
def test_chained_kernels_wait_for_their_inputs():
    """Replayed back to back, they give the bits that they give one at a time."""
    norm, up, down = (torch.randn(x).bfloat16() for x in (1024, (6144, 1024), (1024, 3072)))
    start = torch.randn(8, 1024).bfloat16()

    def layers(after):
        residual, x = start.clone(), None
        for _ in range(20):
            x = after(rms_norm(residual, norm, 0.1, x))
            x = after(linear.linear(after(linear.linear(x, up, gated=True)), down))
        return residual

    expected = layers(lambda x: torch.cuda.synchronize() or x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = layers(lambda x: x)
    for _ in range(50):
        graph.replay()
        assert torch.equal(actual, expected)


def with_gradients(function, tensors, *rest):
    leaves = [x if x is None else x.detach().requires_grad_() for x in tensors]
    outputs = function(*leaves, *rest)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator(outputs[0].device).manual_seed(1)
    grads = [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in outputs]
    return *outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], grads)


@pytest.mark.parametrize(("rows", "width"), [(3, 40), (1030, 8), (5, 2560)])
@pytest.mark.parametrize(("adds", "centered"), [(False, False), (True, True)])
def test_add_norm(rows, width, adds, centered, dtype):
    x, add = torch.randn(2, rows, width, dtype=dtype)
    tensors = x, add if adds else None, torch.randn(width, dtype=dtype)
    expected = with_gradients(add_norm.reference, fp32(*tensors), 0.1, centered)
    actual = with_gradients(add_norm.triton, tensors, 0.1, centered)
    for pair in zip(actual, expected, strict=True):
        check(*pair)


@pytest.mark.parametrize("shape", [(8, 2, 128), (1, 7, 64), (3, 1, 48)])
@pytest.mark.parametrize("normed", [False, True])
def test_split_heads(shape, normed, dtype):
    groups, queries, width = shape
    tensors = [torch.randn(6, groups, queries + 2, width, dtype=dtype)]
    tensors += [torch.randn(width, dtype=dtype) if normed else None for _ in range(2)]
    rest = 0.1, torch.cat(placement(6, width // 2, 6)[:2], dim=1)
    expected = with_gradients(split_heads.reference, fp32(*tensors), *rest)
    for pair in zip(with_gradients(split_heads.triton, tensors, *rest), expected, strict=True):
        check(*pair)


@pytest.mark.parametrize("width", [24, 3072])
def test_gated_linear(width, dtype):
    tensors = [torch.randn(x, dtype=dtype) for x in ((5, 2 * width), (16, width), (5, 16))]
    expected = with_gradients(gated_linear.reference, fp32(*tensors))
    for pair in zip(with_gradients(gated_linear.triton, tensors), expected, strict=True):
        check(*pair)


@pytest.mark.parametrize("width", [24, 3072])
def test_swiglu(width, dtype):
    x = torch.randn(3, 2 * width, dtype=dtype) * 3
    check(swiglu.triton(x), swiglu.reference(x.float()))


@pytest.mark.parametrize(
    ("queries", "width", "pairs", "normed", "hybrid"),
    [
        (2, 128, 64, True, False),
        (7, 24, 12, False, False),
        (3, 256, 32, True, True),
        (1, 24, 3, True, True),
    ],
)
def test_write_gqa(queries, width, pairs, normed, hybrid, dtype):
    qkv = torch.randn(5, 3 * (queries * (1 + hybrid) + 2) * width, dtype=dtype)
    norms = torch.randn(2, width, dtype=dtype) if normed else (None, None)
    at, cache = placement(5, pairs, 32), torch.randn(32, 3, 2 * width, dtype=dtype)
    (cache32,) = fp32(cache)
    expected = write_gqa.reference(*fp32(qkv, *norms), 0.1, at, cache32, hybrid, hybrid)
    check(write_gqa.triton(qkv, *norms, 0.1, at, cache, hybrid, hybrid), expected)
    check(cache, cache32)


@pytest.mark.parametrize(("heads", "rank", "tail"), [(16, 512, 64), (3, 40, 12)])
def test_write_mla(heads, rank, tail, dtype):
    shapes = (5, heads, 24 + tail), (5, rank + tail), (rank,)
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    at, cache = placement(5, tail // 2, 32), torch.randn(32, 1, rank + tail, dtype=dtype)
    (cache32,) = fp32(cache)
    out = inputs[0] if heads == 16 else torch.randn(5, heads, rank + tail, dtype=dtype)
    (expected,) = fp32(out)
    write_mla.reference(*fp32(*inputs), 0.1, at, cache32, expected)
    write_mla.triton(*inputs, 0.1, at, cache, out)
    check(out, expected)
    check(cache, cache32)


@pytest.mark.parametrize(("heads", "width", "half"), [(64, 128, 32), (3, 20, 6)])
@pytest.mark.parametrize("pairs", [False, True])
def test_rotate_starts(heads, width, half, pairs, dtype):
    x, at = torch.randn(5, heads, width, dtype=dtype), placement(5, half, 5)
    (expected,) = fp32(x)
    rotate_starts.reference(expected, at, pairs)
    rotate_starts.triton(x, at, pairs)
    check(x, expected)


@pytest.mark.parametrize("most_splits", [1, 5], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("heads", "groups", "key", "value", "row"),
    [
        (4, 2, 128, 128, 256),
        (7, 1, 24, 24, 48),
        (8, 2, 256, 256, 512),
        (20, 1, 576, 512, 576),
        (4, 1, 48, 40, 48),
    ],
    ids=["gqa", "gqa-odd", "gqa-wide", "mla", "mla-odd"],
)
def test_paged_attention(heads, groups, key, value, row, most_splits, dtype, monkeypatch):
    monkeypatch.setattr("mcore_compat.kernels.paged_attention._MAX_SPLITS", most_splits)
    lengths, per_row = torch.tensor([700, 0, 1, 65]), 700 // PAGE + 1
    pages = Pages(torch.randperm(4 * per_row).view(4, per_row).int(), lengths)
    query = torch.randn(4, heads, key, dtype=dtype)
    cache = torch.randn(4 * per_row * PAGE, groups, row, dtype=dtype)
    expected = paged_attention.reference(*fp32(query, cache), pages, 2 * key**-0.5, value)
    check(paged_attention.triton(query, cache, pages, 2 * key**-0.5, value), expected)


@pytest.mark.parametrize(("tokens", "fan_out"), [(3, 2), (90, 3), (20, 1), (300, 3)])
def test_grouped_linear(tokens, fan_out, dtype):
    x = torch.randn(tokens, 136, dtype=dtype)
    weights = [torch.randn(72, 136, dtype=dtype) / 8 for _ in range(5)]
    experts, order = torch.randint(1, 4, (tokens * fan_out,)).sort()
    bounds = torch.searchsorted(experts, torch.arange(6), out_int32=True)
    expected = grouped_linear.reference(x.float(), ExpertWeights(fp32(*weights)), order, bounds)
    check(grouped_linear.triton(x, ExpertWeights(weights), order, bounds), expected)


def test_mix_experts_equals_a_loop_over_tokens():
    x, gates, chosen = torch.randn(6, 16), torch.rand(6, 2), torch.rand(6, 4).topk(2).indices
    up, down = torch.randn(4, 24, 16) / 4, torch.randn(4, 16, 12) / 4
    expected = torch.zeros_like(x)
    for token, place in torch.ones(6, 2).nonzero().tolist():
        gate, linear = (up[chosen[token, place]] @ x[token]).chunk(2)
        expected[token] += (
            gates[token, place] * down[chosen[token, place]] @ (F.silu(gate) * linear)
        )
    check(mix_experts(x, chosen, gates, ExpertWeights(up), ExpertWeights(down)), expected)


@pytest.mark.parametrize("vocabulary", [12, 10_000])
@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (5, 1.0), (-1, 0.7), (1, 1.0)])
def test_draw(vocabulary, top_k, top_p):
    logits, uniform = torch.randn(24, vocabulary) * 4, torch.rand(24)
    uniform[0] = 0.0
    floor = lowest_kept(logits, 0.8, top_k, top_p)
    tokens, scores = draw.triton(logits, 0.8, floor, uniform)
    expected_tokens, expected_scores = draw.reference(logits, 0.8, floor, uniform)
    assert tokens.equal(expected_tokens)
    check(scores, expected_scores)


def test_the_largest_uniform_draws_no_token_that_was_cut():
    logits = torch.randn(16, 10_000)
    floor = lowest_kept(logits, 1.0, 3, 1.0)
    for twin in (draw.triton, draw.reference):
        tokens, _ = twin(logits, 1.0, floor, torch.full([16], 1 - 2**-24))
        assert (logits[range(16), tokens] >= floor).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(7, 1.0), (-1, 0.6), (20, 0.8), (1, 0.5), (99, 0.01)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(30, 50) * 2
    cut = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k % 51)(None, logits / 1.3))
    assert (logits >= lowest_kept(logits, 1.3, top_k, top_p)[:, None]).equal(cut.isfinite())


@pytest.mark.parametrize(("rows", "vocabulary", "width"), [(5, 12, 40), (131, 600, 128)])
def test_log_prob_kernels(rows, vocabulary, width, dtype):
    hidden, weight = (torch.randn(x, width, dtype=dtype) / 2 + 0.5 for x in (rows, vocabulary))
    targets = torch.randint(vocabulary, (rows,))
    targets[:3] = torch.tensor([-1, vocabulary, vocabulary - 1])  # Two are another rank's.
    stats = part_stats.reference(*fp32(hidden, weight), targets, 0.6)
    check(log_probs._merged(part_stats.triton(hidden, weight, targets, 0.6), 0.6), stats)
    rest = targets, 0.6, torch.cat([torch.randn(2, rows), stats[1:, 0]])
    expected = logit_grads.reference(*fp32(hidden, weight), *rest)
    check(logit_grads.triton(hidden, weight, *rest), expected)


@pytest.mark.parametrize("temperature", [1e-5, 1e-9])
@pytest.mark.parametrize("kind", ["reference", "triton"])
def test_a_certain_token_gets_no_gradient(temperature, kind, dtype, monkeypatch):
    for name in ("part_stats", "logit_grads"):
        monkeypatch.setattr(log_probs, name, getattr(getattr(log_probs, name), kind))
    hidden, weight = (torch.randn(x, 32, dtype=dtype, requires_grad=True) for x in (64, 257))
    targets = (hidden.double() @ weight.double().T).argmax(dim=1)
    both = torch.stack(log_probs.token_log_probs(hidden, weight, targets, temperature))
    assert not any(x.any() for x in (both, *torch.autograd.grad(both.sum(), [hidden, weight])))


def test_token_log_probs_equal_autograd_on_whole_logits(dtype, device, monkeypatch):
    monkeypatch.setitem(log_probs._CHUNK_LOGITS, device.type, 1)
    ours = [(torch.randn(rows, 32) / 2).to(dtype).requires_grad_() for rows in (70, 600)]
    theirs = [x.detach().float().requires_grad_() for x in ours]
    targets, weights = torch.randint(600, (70,)), torch.randn(2, 70)
    actual = torch.stack(log_probs.token_log_probs(*ours, targets, 1.5))
    policy = torch.distributions.Categorical(logits=theirs[0] @ theirs[1].T / 1.5)
    expected = torch.stack([policy.log_prob(targets), policy.entropy()])
    check(actual, expected)
    (actual * weights).sum().backward()
    (expected * weights).sum().backward()
    for x, y in zip(ours, theirs, strict=True):
        check(x.grad, y.grad)


@pytest.mark.parametrize(("groups", "key", "value"), [(2, 128, 128), (4, 192, 128), (1, 20, 12)])
@pytest.mark.parametrize("causal", [True, False])
def test_varlen_attention_equals_a_masked_softmax(groups, key, value, causal, dtype):
    lengths = torch.tensor([5, 130, 1, 5, 0, 64])
    shapes = (205, 4, key), (205, groups, key), (205, groups, value)
    ours = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    theirs = [x.detach().float().requires_grad_() for x in ours]
    owner = torch.arange(6).repeat_interleave(lengths)
    visible = (owner[:, None] == owner).tril(0 if causal else 205)
    q, k, v = (x.repeat_interleave(4 // x.shape[1], dim=1).transpose(0, 1) for x in theirs)
    scores = (q @ k.mT * 0.1).masked_fill(~visible, -torch.inf)
    expected = (scores.softmax(-1) @ v).transpose(0, 1)
    actual = varlen_attention(
        *ours, F.pad(lengths.cumsum(0), (1, 0)), 130, scale=0.1, causal=causal
    )
    check(actual.detach(), expected.detach())
    weights = torch.randn_like(expected)
    (actual * weights).sum().backward()
    (expected * weights).sum().backward()
    for x, y in zip(ours, theirs, strict=True):
        check(x.grad, y.grad)


def test_the_causal_kernel_for_narrow_values(dtype):
    boundaries = torch.tensor([0, 5, 135, 136, 136, 170]).int()
    *ours, grad = (torch.randn(170, 2, x, dtype=dtype) for x in (192, 192, 128, 128))
    theirs = [x.requires_grad_() for x in fp32(*ours)]
    expected = varlen_attention(*theirs, boundaries, 130, scale=0.1)
    actual = CausalAttention.apply(
        *(x.requires_grad_() for x in ours), Segments.apart(boundaries, 130), 0.1
    )
    check(actual.detach(), expected.detach())
    grads = (
        torch.autograd.grad(actual, ours, grad),
        torch.autograd.grad(expected, theirs, grad.float()),
    )
    for pair in zip(*grads, strict=True):
        check(*pair)


@pytest.mark.parametrize(
    ("groups", "queries", "key", "value"), [(2, 2, 128, 128), (1, 7, 24, 24), (2, 1, 192, 128)]
)
def test_segments_see_their_prefix(groups, queries, key, value, dtype):
    """A sequence alone, then a prefix of 70 tokens with three continuations."""
    table = [[3, 73, 0, 0, 150], [0, 3, 0, 0, 3]]
    table += [[start, stop, 3, 73, stop] for start, stop in ((73, 74), (74, 140), (140, 150))]
    visible = torch.zeros(150, 150, dtype=torch.bool)
    for start, stop, prefix, prefix_stop, _ in table:
        visible[start:stop, start:stop] = visible[start:stop, prefix:prefix_stop] = True
    shapes = (groups * queries, key), (groups, key), (groups, 16 + value)
    tensors = [torch.randn(150, *shape, dtype=dtype) for shape in shapes]

    def ours(q, k, v):
        return CausalAttention.apply(
            q, k, v[..., 16:], Segments(torch.tensor(table).int(), 70), 0.1
        )

    def dense(q, k, v):
        k, v = (x.repeat_interleave(queries, dim=1) for x in (k, v[..., 16:]))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * 0.1).masked_fill(~visible.tril(), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    expected = with_gradients(dense, fp32(*tensors))
    for pair in zip(with_gradients(ours, tensors), expected, strict=True):
        check(*pair)


def test_a_single_token_attends_to_its_own_value(dtype):
    query, value = torch.randn(1, 4, 16, dtype=dtype), torch.randn(4, 1, 16, dtype=dtype)
    alone = Segments.apart(torch.tensor([0, 1]), 1)
    check(CausalAttention.apply(query, query, value.transpose(0, 1), alone, 1.0)[0], value[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(2560,), (5, 0, 130, 2101, 1600, 64), (2000, 1900)])
def test_long_mla_sequences_equal_fp32(lengths):
    boundaries, tokens = F.pad(torch.tensor(lengths).cumsum(0), (1, 0)), sum(lengths)
    *ours, grad = (torch.randn(tokens, 4, x, dtype=torch.bfloat16) for x in (192, 192, 128, 128))
    results = []
    for tensors in [ours, fp32(*ours)]:
        output = varlen_attention(
            *(x.requires_grad_() for x in tensors), boundaries, tokens, scale=0.1
        )
        results.append([output.detach(), *torch.autograd.grad(output, tensors, grad.to(output))])
    for pair in zip(*results, strict=True):
        check(*pair)


@pytest.mark.parametrize(("vocabulary", "spread"), [(3, 1), (50, 8), (20_000, 4)])
@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9])
def test_nucleus_floor(vocabulary, spread, top_p):
    logits = torch.randn(4, vocabulary) * spread
    logits[0], logits[1] = 2.0, logits[1].round()  # Ties.
    expected = nucleus_floor.reference(logits, 0.7, top_p)
    assert nucleus_floor.triton(logits, 0.7, top_p).equal(expected)


def test_nucleus_floor_ends_on_logits_that_are_not_finite():
    logits = torch.randn(4, 50)
    logits[range(3), 7] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = nucleus_floor.reference(logits[2:], 1.0, 0.5)
    assert nucleus_floor.triton(logits, 1.0, 0.5)[2:].equal(expected)


@pytest.mark.parametrize(("heads", "width", "pairs"), [(16, 128, False), (3, 12, True)])
def test_rope(heads, width, pairs, dtype):
    ours = torch.randn(5, 2, heads, width + 16, dtype=dtype, requires_grad=True)
    theirs = ours.detach().float().requires_grad_()
    angles, weights = torch.randn(5, width) * 900, torch.randn(5, 2, heads, width)
    actual = rope.triton(ours[..., 16:], angles, pairs, 1.2)
    expected = rope.reference(theirs[..., 16:], angles, pairs, 1.2)
    check(actual.detach(), expected.detach())
    (actual * weights).sum().backward()
    (expected * weights).sum().backward()
    check(ours.grad, theirs.grad)


@pytest.mark.parametrize(("queries", "prompt"), [(2, 32), (4, 599), (7, 41)])
@pytest.mark.parametrize("own_splits", [1, 2])
def test_bundles_read_their_common_pages_once(queries, prompt, own_splits, dtype, monkeypatch):
    """Five samples of a prompt, of which one is idle, then one of another, and an idle row."""
    splits = iter([own_splits, 3])
    monkeypatch.setattr("mcore_compat.kernels.paged_attention._splits", lambda *_: next(splits))
    lengths = torch.tensor([prompt + x for x in (1, 70, -prompt, 16, 5)] + [9, 0])
    width = prompt // PAGE + 5
    table = torch.randperm(7 * width).view(7, width).int()
    table[:5, : prompt // PAGE] = table[0, : prompt // PAGE].clone()
    size = bundle_size(queries)
    rows = [[row, min(size, 5 - row)] for row in range(0, 5, size)]
    bundles = Bundles(
        torch.tensor([prompt] * 5 + [0, 0]).int(), torch.tensor([*rows, [0, 0]]).int(), prompt
    )
    cache = torch.randn(7 * width * PAGE, 2, 64, dtype=dtype)
    slots = Pages(table, lengths).slots()[:5, :prompt]
    cache[slots] = cache[slots[0]]
    query, active = torch.randn(7, 2 * queries, 32, dtype=dtype), lengths > 0
    expected = paged_attention.reference(*fp32(query, cache), Pages(table, lengths), 0.2, 32)
    for row, count in rows:
        table[row + 1 : row + count, : prompt // PAGE] = 0  # Only the first row is looked at.
    actual = paged_attention.triton(query, cache, Pages(table, lengths, PAGE, bundles), 0.2, 32)
    assert actual.isfinite().all()
    check(actual[active], expected[active])
