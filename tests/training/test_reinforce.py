"""Reinforcement learning: its reward, its gradient, and a whole second stage."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import toy

from transformer import Config, Translator
from transformer.config import MeshConfig
from transformer.data.batches import Batches
from transformer.data.store import TokenStore
from transformer.decoding.queries import Query
from transformer.system.mesh import make_mesh
from transformer.training import reinforce
from transformer.training.state import State
from transformer.training.step import Trainer


def test_gleu_is_nltks():
    nltk = pytest.importorskip("nltk.translate.gleu_score")
    for output, reference in [*toy.token_pairs(200, vocab_size=7, longest=12), ([], [4]), ([], [])]:
        assert reinforce.gleu(output, reference) == pytest.approx(nltk.sentence_gleu([reference], output))


def test_the_gradient_is_that_of_equation_9(monkeypatch):
    model, params = toy.model_and_params(encoder_layers=1, decoder_layers=1)
    config = Config.from_dict({"train.rl_samples": 3, "train.rl_likelihood": 0.1, "train.accumulation": 2})
    pairs, trainer = toy.token_pairs(3), Trainer(config, model, make_mesh(MeshConfig()))
    batches = Batches(TokenStore.of(pairs), sum(len(target) + 1 for _, target in pairs), 16, 0)
    drawn = {tuple(source): [target, target[:1] * 2, [*target, *[5] * 20]] for source, target in pairs}
    monkeypatch.setattr(reinforce, "_sample", lambda _, sources, *__: [drawn[tuple(source)] for source in sources])
    translator = SimpleNamespace(query=lambda source: Query(source, limit=50))
    fed = reinforce.sampling_feed(batches.content, trainer, lambda *_: translator)(1, State(params, None))
    _, gradients = toy.gradients(model, params, fed.batch, config, step=1, microbatches=2)

    examples, weights = [], []
    for source, target in pairs:
        rewards = np.array([reinforce.gleu(sample, target) for sample in drawn[tuple(source)]])
        examples += [(source, sample) for sample in (target, *drawn[tuple(source)])]
        weights += [0.1, *(rewards - rewards.mean()) / 3]
    alone = toy.pack(examples, [[i] for i in range(12)], 28)
    is_kept = (alone.labels != 0) & (np.arange(28) < 15)  # What a row holds of a sample that does not end in it.

    def loss(params):
        log_probs = jax.nn.log_softmax(model.apply({"params": params}, alone.source, alone.target))
        of_labels = (log_probs * jax.nn.one_hot(alone.labels, 23)).sum(2)
        return -(of_labels * is_kept).sum(1) @ np.array(weights) / fed.tokens

    np.testing.assert_allclose(toy.flat(gradients), toy.flat(jax.jit(jax.grad(loss))(params)), atol=1e-5)


def test_a_second_stage_resumes_exactly(cli, corpus, unbroken, tmp_path):
    def train(name, steps, **changes):
        settings = {"train.init_from": unbroken, "train.rl_samples": 2, "train.batch_tokens": 40, "train.steps": steps}
        settings |= {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "data.dev": "", "data.test": ""}
        settings["optimizer.epsilon"] = 1e-9  # The default, since SGD has no use for another.
        return cli(*toy.train_flags(corpus, tmp_path / name, settings | {"decode.average": 1} | changes))

    assert "refines a trained run" in train("none", 1, **{"train.init_from": ""}).error()
    assert [train(*launch).code for launch in (("whole", 4), ("parts", 2), ("parts", 4))] == [0] * 3
    assert "decode.extra_length was" in train("parts", 6, **{"decode.extra_length": 0}).error()
    whole, parts = (toy.flat(Translator.load(tmp_path / name).params) for name in ("whole", "parts"))
    np.testing.assert_array_equal(whole, parts)
    assert (whole != toy.flat(Translator.load(unbroken).params)).any()
    rewards = [[line["gleu"] for line in toy.metrics(tmp_path / name)] for name in ("whole", "parts")]
    assert rewards[0] == rewards[1]
    assert 0 < max(rewards[0]) < 1
