"""`use_fused_loss` and `use_fused_head` in a `GPTModel`, through Megatron's DDP and schedules."""

import logging
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest
import torch

import oracle
import watching
from breadth import cases
from logs import logged
from manual import recipe
from megatron_models import (
    BATCH,
    CLASSES,
    LENGTH,
    MEGATRON,
    batch,
    gpt,
    megatrons_batch_invariant_mode,
    parallel,
)
from ranks import on_ranks
from shardloss.integrations.megatron import (
    use_fused_head,
    use_fused_loss,
    vocab_parallel_cross_entropy,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.skipif(not MEGATRON, reason="needs megatron-core"),
]


def switch_head(model):
    use_fused_head(model, chunk_size=watching.CHUNK)


@contextmanager
def on_kernels():
    """For the loss alone, whose model still builds its shard of the logits."""
    with watching.quiet(), watching.watched(CLASSES, 2) as seen:
        yield
    assert seen.passes > 0


SWITCHES = {
    "loss": (use_fused_loss, on_kernels),
    "head": (switch_head, lambda: watching.fused(CLASSES, 2)),
}
head_first = cases("what", ["head"], ["loss"])


def with_ddp(model, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    return DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), model)


def iteration(state, model):
    """Two micro-batches through Megatron's schedule: their losses, and each `main_grad`."""
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward_step(batches, model):
        given = next(batches)
        mask = (given["input_ids"] % 3 != 0).float()
        return model(**given), lambda losses: (
            (losses * mask).sum() / mask.sum(),
            losses.detach().clone(),
        )

    model.config.finalize_model_grads_func = finalize_model_grads
    model.config.no_sync_func = model.no_sync
    model.zero_grad_buffer()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter([batch(2 * state.get_data_parallel_rank() + i) for i in range(2)]),
        model=[model],
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    grads = {name: each.main_grad.clone() for name, each in model.named_parameters()}
    assert all(each.grad is None for each in model.parameters())
    assert all(grad.any() for name, grad in grads.items() if name.endswith("embeddings.weight"))
    return losses, grads


def check_iterations(state, what, ddp=None, **changes):
    switch, watch = SWITCHES[what]
    model, stock = (with_ddp(gpt(**changes), **ddp or {}) for _ in range(2))
    switch([model])
    for _ in range(2):
        with watch() if state.is_pipeline_last_stage() else watching.quiet():
            ours = iteration(state, model)
        torch.testing.assert_close(ours, iteration(state, stock), rtol=1e-4, atol=2e-6)


@cases("fusion", [None, "te"], ["native"])
@on_ranks(4)
def test_the_loss_whatever_the_fusion(ranks, fusion):
    with parallel() as state:
        model, stock = with_ddp(gpt(cross_entropy_loss_fusion=bool(fusion))), with_ddp(gpt())
        model.config.cross_entropy_fusion_impl = fusion or "native"
        recipe("megatron loss", model=model)
        with on_kernels():
            ours = iteration(state, model)
        torch.testing.assert_close(ours, iteration(state, stock), rtol=1e-4, atol=2e-6)


@cases(
    "tied, sequence, overlap",
    [(False,) * 3, (True,) * 3],
    [each for each in product([False, True], repeat=3) if len(set(each)) > 1],
)
@on_ranks(4)
def test_the_head(ranks, tied, sequence, overlap):
    with parallel() as state:
        names = ["overlap_grad_reduce", "overlap_param_gather", "use_distributed_optimizer"]
        ddp = dict.fromkeys(names, overlap)
        check_iterations(state, "head", ddp, tied=tied, sequence_parallel=sequence)


@pytest.mark.parametrize("what", SWITCHES)
@on_ranks(4)
def test_training_with_the_distributed_optimizer(ranks, what):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    def train(state, model):
        settings = {"lr": 0.01, "adam_eps": 1e-3, "clip_grad": 0.5}
        config = OptimizerConfig(use_distributed_optimizer=True, **settings)
        optimizer, log = get_megatron_optimizer(config, [model]), []
        for _ in range(3):
            optimizer.zero_grad()
            losses = iteration(state, model)[0]
            stepped, norm, _ = optimizer.step()
            assert stepped and norm > 0.5  # so it clips
            log.append([losses, float(norm)])
        assert log[-1][0][0].mean() < log[0][0][0].mean()
        return log, [each.detach() for each in model.parameters()]

    switch, watch = SWITCHES[what]
    with parallel() as state:
        model, stock = (
            with_ddp(gpt(tied=True, sequence_parallel=True), use_distributed_optimizer=True)
            for _ in range(2)
        )
        switch(model)
        with watch():
            ours = train(state, model)
        torch.testing.assert_close(ours, train(state, stock), rtol=1e-4, atol=2e-6)


@on_ranks(4)
def test_deferred_logits_have_the_whole_length_under_sequence_parallelism(ranks):
    with parallel():
        model, stock = (gpt(sequence_parallel=True) for _ in range(2))
        switch_head(model)
        loss = model.compute_language_model_loss = model._shardloss.installed_loss = mock.Mock()
        with pytest.warns(match="did not run"):
            model(**batch(0))
        stock.compute_language_model_loss = lambda labels, logits: logits.shape
        assert loss.call_args.args[1].shape == stock(**batch(0))


@head_first
@on_ranks(4)
def test_a_pipeline_with_tied_weights(ranks, what):
    with parallel(pipeline=2) as state:
        check_iterations(state, what, tied=True)


@pytest.mark.skipif((0, 19) <= MEGATRON < (0, 21), reason="these releases read the logits")
@head_first
@on_ranks(4)
def test_multi_token_prediction(ranks, what):
    with parallel() as state:
        check_iterations(state, what, tied=True, mtp_num_layers=1)


@pytest.mark.skipif(MEGATRON < (0, 21), reason="needs Megatron-Core 0.21")
@pytest.mark.parametrize("pipeline", [1, 2])
@on_ranks(4)
def test_a_hybrid_model(ranks, pipeline):
    with parallel(pipeline=pipeline) as state:
        check_iterations(state, "head", hybrid=True, tied=True, sequence_parallel=pipeline == 1)


@pytest.mark.skipif(MEGATRON < (0, 17), reason="needs Megatron-Core 0.17")
@head_first
@on_ranks(4)
def test_mup_scales_the_logits(ranks, what):
    with parallel() as state:
        check_iterations(state, what, use_mup=True, mup_base_hidden_size=4)


@on_ranks(4)
def test_bfloat16_is_as_close_to_float32_as_megatron_is(ranks):
    from megatron.core.transformer.module import Float16Module

    def halved():
        model = gpt(tied=True)
        model.config.bf16 = True
        return with_ddp(Float16Module(model.config, model), grad_reduce_in_fp32=True)

    with parallel() as state:
        model = halved()
        switch_head(model)
        with watching.fused(CLASSES, 2):
            ours = iteration(state, model)[1]
        stock, exact = (iteration(state, each)[1] for each in (halved(), with_ddp(gpt(tied=True))))
    ours, stock, exact = (
        torch.cat([*map(torch.flatten, x.values())]) for x in (ours, stock, exact)
    )
    assert ours.dtype == torch.float32
    assert 0 < (ours - exact).norm() < 2 * (stock - exact).norm()


@on_ranks(4)
def test_float32_logits_and_an_unrounded_main_grad(ranks):
    from megatron.core.transformer.module import Float16Module

    with parallel() as state:
        model, given, hidden = gpt(), batch(0), []
        model.config.bf16 = True
        wrapped = with_ddp(Float16Module(model.config, model), grad_reduce_in_fp32=True)
        layer = model.output_layer
        layer.output_dtype = torch.float32  # from GPTModel(logit_dtype=...), where there is one
        layer.weight.data *= 100
        layer.register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
        switch_head(wrapped)
        wrapped.zero_grad_buffer()
        (losses := wrapped(**given)).sum().backward()
        shards = [torch.empty_like(layer.weight) for _ in range(2)]
        torch.distributed.all_gather(shards, layer.weight.data, layer.tp_group)
        weight = torch.cat(shards).double().requires_grad_()
        exact = -oracle.token_stats(hidden[0].double() @ weight.T, given["labels"].T).logprob.T
        (grad,) = torch.autograd.grad(exact.sum(), weight)
        grad, found = grad.chunk(2)[state.get_tensor_model_parallel_rank()], layer.weight.main_grad
    assert oracle.error(losses, exact) < 2e-6 and oracle.error(found, grad) < 2**-8
    assert (found != found.bfloat16()).any()


@pytest.mark.skipif(MEGATRON < (0, 21), reason="needs Megatron-Core 0.21")
@pytest.mark.parametrize("kind", ["output_logits", "mtp_logits"])
@on_ranks(4)
def test_a_step_that_observes_the_logits_builds_them(ranks, kind):
    from megatron.core.tensor_observation import capture_tensor_observations

    with parallel():
        (model, stock), norms = (gpt(tied=True, mtp_num_layers=1) for _ in "ab"), []
        switch_head(model)
        kinds = frozenset([kind])
        observing = capture_tensor_observations(lambda *seen: norms.append(seen[3].norm()), kinds)
        with observing, pytest.warns(match="a metric of the logits"):
            torch.testing.assert_close(model(**batch(0)), stock(**batch(0)))
        assert norms[0] == norms[1]


@on_ranks(4)
def test_the_gradient_is_kept_after_a_fused_product_has_written_main_grad(ranks):
    with parallel():
        model, stock = with_ddp(gpt()), gpt()
        recipe("megatron head", model=model)
        weight = model.module.output_layer.weight
        model.zero_grad_buffer()
        weight.grad_added_to_main_grad = True  # as `gradient_accumulation_fusion` leaves it
        for each in (model, stock):
            each(**batch(0)).sum().backward()
    torch.testing.assert_close(weight.main_grad, stock.output_layer.weight.grad)


@pytest.mark.parametrize("what", SWITCHES)
@on_ranks(4)
def test_logits_negative_labels_and_gathered_logits(ranks, what):
    switch, watch = SWITCHES[what]
    with parallel():
        model, stock, given = gpt(), gpt(), batch(0)
        switch(model), switch(model)
        expected, labels = stock(**given), given.pop("labels")
        with watching.quiet():
            assert torch.equal(model(**given), stock(**given))
        labels[0, 0], labels[1, 2] = -1, -100
        with watch():
            losses = [model(**given, labels=labels, runtime_gather_output=x) for x in (False, True)]
    torch.testing.assert_close(losses, [expected * (labels >= 0)] * 2)


@pytest.mark.parametrize("what", SWITCHES)
@on_ranks(4)
def test_a_release_that_goes_around_the_hook_is_noticed(ranks, what):
    with parallel():
        model = gpt()
        SWITCHES[what][0](model)
        del model.compute_language_model_loss
        with pytest.warns(UserWarning, match=f"the fused {what} of GPTModel did not run"):
            model(**batch(0))
        with watching.quiet():
            model(**batch(0))


@head_first
@on_ranks(4)
def test_it_logs_one_line_in_a_release_that_has_gained_an_argument(ranks, what):
    from megatron.core.models.common.language_module.language_module import LanguageModule

    with parallel():
        model, expected = gpt(), gpt()(**batch(0))
        changed = mock.patch.object(
            LanguageModule, "compute_language_model_loss", lambda self, labels, logits, mask=None: 0
        )
        with changed, logged() as records:
            SWITCHES[what][0](model)
            torch.testing.assert_close([model(**batch(0)) for _ in "ab"], [expected] * 2)
        assert records == [(logging.INFO, f"shardloss: the fused {what} of GPTModel is on")]
        with pytest.raises(ValueError, match="its new argument `mask`"):
            model.compute_language_model_loss(None, None, expected)


@on_ranks(4)
def test_batch_invariant_mode_gives_the_bits_of_one_token_on_one_rank(ranks):
    logits, labels, alone = watching.invariant_batch(CLASSES)
    with parallel() as state:
        model = gpt()
        model.config.batch_invariant_mode = True
        use_fused_loss(model)
        shard = logits.chunk(2, -1)[state.get_tensor_model_parallel_rank()]
        assert torch.equal(
            -model.compute_language_model_loss(labels[None], shard[:, None])[0], alone
        )
        with megatrons_batch_invariant_mode():
            assert torch.equal(-vocab_parallel_cross_entropy(shard, labels), alone)


def setting(name, value=True):
    return lambda model: setattr(model.config, name, value)


def on_the_layer(name, value):
    return lambda model: setattr(model.output_layer, name, value)


AGAINST_BOTH = {
    "cross_entropy_mxfp8_grad": setting("cross_entropy_mxfp8_grad"),
    "of its own": lambda model: setattr(model, "compute_language_model_loss", print),
}
AGAINST_THE_HEAD = {
    "batch_invariant_mode": setting("batch_invariant_mode"),
    "defer_embedding_wgrad_compute": setting("defer_embedding_wgrad_compute"),
    "config_logger_dir": setting("config_logger_dir", "logs"),
    "mtp_kl_loss_weight": setting("mtp_kl_loss_weight", 0.5),
    "in its own way": on_the_layer("forward", print),
    "a Linear": lambda model: setattr(model, "output_layer", torch.nn.Linear(16, 1)),
    "gtp_remat_size": on_the_layer("gtp_remat_size", 2),
    "logit_dtype": on_the_layer("output_dtype", torch.float64),
    "hook": lambda model: model.output_layer.register_forward_hook(print),
    "FSDP": lambda model: setattr(model.output_layer.weight, "__fsdp_param__", True),
}


@on_ranks(4)
def test_what_cannot_be_served_is_refused_by_name(ranks):
    from megatron.core.models.common.language_module.language_module import LanguageModule

    with parallel():
        for cause, change in (AGAINST_BOTH | AGAINST_THE_HEAD).items():
            fine, model = gpt(), gpt()
            change(model)
            for switch in [use_fused_head] + [use_fused_loss] * (cause in AGAINST_BOTH):
                with pytest.raises(ValueError, match=f"cannot handle GPTModel.*{cause}"):
                    switch([fine, model])
            assert "compute_language_model_loss" not in vars(fine)
            # And when it comes after the switch. The deferral's buffers are made with the model.
            if cause in AGAINST_THE_HEAD and "defer" not in cause:
                use_fused_head(fine), change(fine)
                with pytest.raises(ValueError, match=f"{cause}.*Use use_fused_loss"):
                    fine(**batch(0))
        with pytest.raises(ValueError, match="no Megatron LanguageModule in Linear"):
            use_fused_loss(torch.nn.Linear(1, 1))
        with pytest.raises(ValueError, match="LanguageModule: it is no GPTModel"):
            use_fused_head(LanguageModule(gpt().config))
        changed = mock.patch.object(
            LanguageModule, "compute_language_model_loss", lambda self, labels, logits, mask: None
        )
        with changed, pytest.raises(ValueError, match="has the new argument `mask`"):
            use_fused_loss(gpt())


@on_ranks(4)
def test_the_assignment_takes_effect_before_0_20_alone(ranks):
    from megatron.core import tensor_parallel

    with parallel():
        model, expected = gpt(), gpt()(**batch(0))
        with mock.patch.dict(vars(tensor_parallel)), watching.watched(CLASSES) as seen:
            function = recipe("megatron")["vocab_parallel_cross_entropy"]
            torch.testing.assert_close(model(**batch(0)), expected)
    assert (seen.passes > 0) == (MEGATRON < (0, 20))
    with pytest.raises(TypeError, match="use_fused_loss"):
        function(None, None, ranks.group)
