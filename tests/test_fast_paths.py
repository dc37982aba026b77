"""Each tuned function against its plain formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer import ModelConfig, UserError
from transformer.decoding.search import top_k
from transformer.model import fused_attention
from transformer.model.attention import Memory, attend
from transformer.model.dropout import NO_NOISE
from transformer.model.layers import softmax
from transformer.model.likelihood import smoothed_cross_entropy, token_log_probs
from transformer.model.products import einsum

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def assert_same_with_gradients(fast, plain, inputs, tolerance):
    def with_gradients(function):
        def run(*inputs):
            result, pull = jax.vjp(function, *inputs)
            return result, *pull(jnp.cos(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape))

        return jax.jit(run)(*inputs)

    for ours, theirs in zip(with_gradients(fast), with_gradients(plain), strict=True):
        assert ours.dtype == jnp.float32
        np.testing.assert_allclose(ours, theirs, atol=tolerance * abs(theirs).max(), rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("spec", ["ni,io->no", "ni,oi->no", "bhni,bhoi->bhno", "bhni,bhio->bhno"])
@pytest.mark.parametrize(("n", "i", "o"), [(1, 16, 24), (5, 3, 1), (300, 64, 200), (300, 200, 64)])
def test_every_form_of_product(spec, dtype, tolerance, n, i, o):
    sizes = {"b": 2, "h": 3, "n": n, "i": i, "o": o}
    inputs = [normal(*(sizes[axis] for axis in term)) for term in spec.partition("->")[0].split(",")]
    fast, plain = (lambda x, y: einsum(spec, x, y, dtype)), (lambda x, y: jnp.einsum(spec, x, y, precision="highest"))
    assert_same_with_gradients(fast, plain, inputs, tolerance)


def test_softmax():
    assert_same_with_gradients(softmax, jax.nn.softmax, [normal(3, 7)], 1e-5)


@pytest.mark.parametrize(("chunks", "smoothing"), [(1, 0.1), (3, 0.0), (4, 0.3)])
def test_the_chunked_loss(chunks, smoothing):
    labels = rng.integers(0, 5, (4, 9))

    def plain(hidden, matrix):
        target = jnp.where(jax.nn.one_hot(labels, 11), 1 - smoothing, smoothing / 10)
        divergence = jax.scipy.special.xlogy(target, target) - target * jax.nn.log_softmax(hidden @ matrix.T)
        return 0.5 * divergence.sum(-1)[labels != 0].sum()

    def fast(hidden, matrix):
        return 0.5 * smoothed_cross_entropy(hidden, matrix, labels, smoothing, "float32", chunks)

    assert_same_with_gradients(fast, plain, [normal(4, 9, 6), normal(11, 6)], 1e-5)


def test_token_log_probs():
    hidden, matrix, labels = normal(4, 9, 6), normal(11, 6), rng.integers(0, 11, (4, 9))
    plain = np.take_along_axis(jax.nn.log_softmax(hidden @ matrix.T), labels[..., None], 2)[..., 0] * (labels != 0)
    np.testing.assert_allclose(token_log_probs(hidden, matrix, labels, "float32", 4), plain, atol=1e-5)


@pytest.mark.parametrize("size", [10, 2048, 9001])
def test_top_k(size):
    scores = normal(5, size)
    scores[0, :8] += 10  # All of the best in one block.
    for ours, theirs in zip(top_k(scores, 8), jax.lax.top_k(scores, 8), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_fused_kernel_stands_in_only_for_the_unchanged_formula(monkeypatch):
    """XLA's own implementation takes cuDNN's place here, behind the same call."""
    fused, calls = fused_attention.fused, []
    monkeypatch.setattr(fused_attention, "fused", lambda *x: calls.append(x[-1]) or fused(*x[:-1], "xla"))
    inputs = normal(2, 8, 16, 64), Memory(normal(2, 8, 64, 18), normal(2, 8, 18, 64)), normal(2, 16, 18) > 0
    config = ModelConfig(attention_kernel="cudnn")
    ours = jax.jit(attend, static_argnums=3)(*inputs, config, NO_NOISE)
    np.testing.assert_allclose(ours, attend(*inputs, ModelConfig(), NO_NOISE), atol=1e-5)
    assert calls.count("cudnn") == 1
    unscaled = fused_attention.with_kernel(lambda queries, *rest: attend(8 * queries, *rest))
    with pytest.raises(UserError, match="no longer Equation 1"):
        unscaled(*inputs, config, NO_NOISE)
