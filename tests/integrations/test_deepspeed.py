"""The transformers adapter in DeepSpeed's engine, beside the stock model."""

import importlib.util

import pytest
import torch

from breadth import cases
from hugging_face import launched
from models import fused, inputs, switch, twins
from ranks import on_ranks
from shardloss.integrations.transformers import token_stats

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]


def losses(model, stage, batches, summed_loss):
    import deepspeed

    # Zeros make stage 3 free each weight as soon as its module has run.
    names = ["param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size"]
    zero = {"stage": stage, "reduce_bucket_size": 1000} | {f"stage3_{name}": 0 for name in names}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step, batch in enumerate(batches):
        loss = engine(**batch).loss if step % 2 else summed_loss(engine, batch) / 9
        engine.backward(loss)
        engine.step()
        yield loss.detach()


@cases("kind, stage", [("llama", 3), ("gemma2", 2)], [("llama", 2), ("gemma2", 3)])
@on_ranks(4)
def test_zero(ranks, kind, stage):
    def from_stats(engine, batch):
        return -token_stats(engine, **batch).logprob.sum()

    def from_loss(engine, batch):
        return engine(**batch, num_items_in_batch=1).loss

    model, stock = twins(kind)
    torch.manual_seed(ranks.rank)
    batches = [inputs() for _ in range(5)]
    with launched(ranks):
        expected = list(losses(stock, stage, batches, from_loss))
        with fused():
            torch.testing.assert_close(
                list(losses(switch(model), stage, batches, from_stats)), expected
            )
