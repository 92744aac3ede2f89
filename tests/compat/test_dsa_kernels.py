"""DSA's chunked and Triton code against the dense definitions, in fp32."""

import pytest
import torch
from torch.testing import assert_close

from mcore_compat.kernels.dsa import spans as chunking
from mcore_compat.kernels.dsa.attention import selection_mask, sparse_attention
from mcore_compat.kernels.dsa.loss import Teacher, indexer_loss
from mcore_compat.kernels.dsa.selection import Index, index_scores, select_keys, top_columns
from mcore_compat.kernels.dsa.spans import Spans
from support.kernels import check, fp32

pytestmark = pytest.mark.usefixtures("on_device")
TOKENS = 150


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch, device):
    monkeypatch.setitem(chunking.CHUNK_ELEMENTS, device.type, 128 * TOKENS)
    monkeypatch.setattr(chunking, "_MAX_ROWS", 64)


@pytest.fixture
def spans(on_device):
    return Spans.causal(torch.tensor([0, 5, 96, 97, TOKENS]), TOKENS)


def random_index(heads, width, dtype=torch.float32, relu=True):
    shapes = (TOKENS, heads, width), (TOKENS, heads), (TOKENS, width)
    return Index(*((torch.randn(shape) / 2).to(dtype) for shape in shapes), relu)


def dense_scores(index, visible):
    products = torch.einsum("qhd,kd->qhk", index.query.float(), index.key.float())
    scores = (products.relu() if index.relu else products) * index.weights.float()[..., None]
    return scores.sum(1).masked_fill(~visible, -torch.inf)


def dense_weights(query, key, visible, scale):
    logits = torch.einsum("qhd,khd->hqk", query, key.expand(-1, query.shape[1], -1)) * scale
    return logits.masked_fill(~visible, -torch.inf).softmax(-1)


def as_mask(selection):
    return (selection[..., None] == torch.arange(TOKENS)).any(1)


def with_gradients(function, tensors, grad):
    tensors = [x.clone().requires_grad_() for x in tensors]
    output = function(*tensors)
    return output.detach(), *torch.autograd.grad(output, tensors, grad.to(output.dtype))


@pytest.mark.parametrize(
    ("heads", "width", "relu"), [(3, 24, True), (32, 128, True), (64, 16, False)]
)
@pytest.mark.parametrize("paged", [False, True])
def test_index_scores(heads, width, relu, paged, dtype):
    spans = Spans.causal(torch.tensor([0, 5, 96, 97, TOKENS]), TOKENS)
    index, rows, window = random_index(heads, width, dtype, relu), slice(90, 101), slice(3, 128)
    expected = dense_scores(index, spans.cover(torch.arange(TOKENS)))[rows, window]
    slots = None
    if paged:
        order = torch.randperm(TOKENS)
        index, slots = index._replace(key=index.key[order]), order.argsort().repeat(11, 1)
    for function in (index_scores.triton, index_scores.reference):
        check(function(*index.of(rows), spans.of(rows), window, slots), expected)


@pytest.mark.parametrize(("width", "k"), [(9, 1), (128, 127), (4300, 2048), (16384, 2048)])
def test_top_columns(width, k):
    scores = torch.randn(5, width)
    scores[0], scores[1], scores[2] = -torch.inf, scores[1].round(), -scores[2].abs()
    scores[3, 3:] = -torch.inf
    expected = top_columns.reference(scores, k).sort().values
    assert top_columns.triton(scores, k).equal(expected)


@pytest.mark.parametrize("topk", [1, 20, 91, 500])
def test_the_best_keys_are_selected_and_ties_go_to_the_earlier(topk, spans):
    index = random_index(2, 16)  # With two heads, a quarter of the scores are exactly 0.
    visible = spans.cover(torch.arange(TOKENS))
    best = dense_scores(index, visible).argsort(descending=True, stable=True)[:, :topk]
    selection = select_keys(index, spans, topk)
    assert as_mask(selection).equal(as_mask(best) & visible)
    assert (selection >= 0).sum(1).equal(visible.sum(1).clamp(max=topk))
    assert selection_mask(selection, slice(0, TOKENS)).equal(as_mask(selection))


@pytest.mark.parametrize(
    ("heads", "width", "value_width", "latent"),
    [
        (3, 56, 40, True),
        (2, 32, 32, True),
        (3, 40, 24, False),
        (2, 12, 16, False),
        *(pytest.param(n, 576, 512, True, marks=pytest.mark.gpu) for n in (16, 128)),
        pytest.param(2, 192, 128, False, marks=pytest.mark.gpu),
        pytest.param(2, 256, 256, False, marks=pytest.mark.gpu),
    ],
)
def test_sparse_attention(heads, width, value_width, latent, dtype):
    spans = Spans.causal(torch.tensor([0, 5, 96, 97, TOKENS]), TOKENS)
    selection, scale = spans.first(70), 2 * width**-0.5
    selection[torch.rand(selection.shape) < 0.4] = -1  # Gaps, and some queries with no key.
    selection[0] = selection[32:64] = -1  # Even a whole tile of them.
    shapes = [(1, width)] if latent else [(heads, width), (heads, value_width)]
    tensors = [torch.randn(TOKENS, *x, dtype=dtype) for x in [(heads, width), *shapes]]
    grad = torch.randn(TOKENS, heads, value_width, dtype=dtype)

    def dense(query, key, value=None):
        visible = as_mask(selection)
        empty = ~visible.any(1, keepdim=True)
        weights = dense_weights(query, key, visible | empty, scale) * ~empty
        value = key[..., :value_width].expand(-1, heads, -1) if latent else value
        return torch.einsum("hqk,khd->qhd", weights, value)

    expected = with_gradients(dense, fp32(*tensors), grad)
    for function in (sparse_attention.triton, sparse_attention.reference):

        def sparse(query, key, value=value_width, function=function):
            return function(query, key, value, selection, scale)

        for pair in zip(with_gradients(sparse, tensors, grad), expected, strict=True):
            check(*pair)


@pytest.mark.parametrize("key_heads", [1, 4])
@pytest.mark.parametrize(("sparse", "relu"), [(False, True), (True, True), (True, False)])
def test_indexer_loss(key_heads, sparse, relu, spans, dtype):
    index, counted = random_index(8, 16, dtype, relu), torch.rand(TOKENS) < 0.8
    query, key = (torch.randn(TOKENS, heads, 24, dtype=dtype) for heads in (4, key_heads))
    selection = select_keys(index, spans, 20) if sparse else None
    visible = as_mask(selection) if sparse else spans.cover(torch.arange(TOKENS))
    target = dense_weights(*fp32(query, key), visible, 0.3).mean(0)

    def dense(*tensors):
        log_probs = dense_scores(Index(*tensors, relu), visible).log_softmax(-1)
        return (target.xlogy(target) - target * log_probs.where(visible, 0))[counted].mean(
            0
        ).sum() * 100

    def chunked(*tensors):
        return 100 * indexer_loss(
            Index(*tensors, relu), Teacher(query, key, 0.3), spans, selection, counted
        )

    loss, *grads = with_gradients(chunked, index[:3], torch.tensor(0.5))
    expected_loss, *expected = with_gradients(dense, fp32(*index[:3]), torch.tensor(0.5))
    assert_close(loss, expected_loss, atol=1e-4, rtol=1e-4)
    for pair in zip(grads, expected, strict=True):
        check(*pair)
