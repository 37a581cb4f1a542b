"""verl's own call sites, before and after they are rerouted."""

import importlib.util
import logging
import os
import runpy
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import models
import oracle
import shardloss
import watching
from breadth import cases
from hugging_face import environment
from launching import shared_folder
from logs import logged
from manual import recipe
from megatron_models import CLASSES, batch, gpt, megatrons_batch_invariant_mode, parallel
from ranks import on_ranks, own_groups
from shardloss.integrations import verl as adapter
from shardloss.integrations.verl import use_fused_loss
from trainer_runs import weights_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]


@contextmanager
def restoring():
    """verl's modules have imported the functions by name before they are rerouted."""
    import verl.models.mcore.model_forward_fused
    import verl.trainer.distillation.megatron.losses
    import verl.utils.experimental.torch_functional
    import verl.workers.engine.fsdp.transformer_impl
    import verl.workers.engine.megatron.transformer_impl  # noqa: F401

    before = {m: dict(vars(m)) for name, m in sys.modules.items() if name.startswith("verl.")}
    try:
        yield
    finally:
        adapter._applied.close()
        adapter._twins.STATUS.reset()
    assert all(
        vars(m)[name] is value for m, names in before.items() for name, value in names.items()
    )


@contextmanager
def rerouted():
    with restoring(), watching.quiet(), watching.watched(CLASSES, 2) as seen:
        recipe("verl")
        yield seen
    assert seen.passes > 0


@contextmanager
def in_small_chunks():
    """verl's call takes no chunk size."""
    head = partial(shardloss.linear_token_stats, chunk_size=watching.CHUNK)
    with mock.patch.object(shardloss, "linear_token_stats", head):
        yield


def jagged(*rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def megatron_step(model, data, processor, **settings):
    from verl.workers.engine.megatron import transformer_impl

    engine = object.__new__(transformer_impl.MegatronEngineWithLMHead)
    engine.enable_routing_replay, engine.tf_config = False, model.config
    off = ["use_fused_kernels", "use_remove_padding", "pad_to_length", "dynamic_context_parallel"]
    # With several chunks, verl's own backward fails.
    settings["entropy_from_logits_chunk_size"] = 2048
    engine.engine_config = SimpleNamespace(**dict.fromkeys(off, False) | settings)
    engine.model_config = SimpleNamespace(
        hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
        mtp=SimpleNamespace(enable=False),
    )
    return engine.forward_step(iter([data]), model, processor, print)[0]


def engine_step(chunked, clamp):
    """The Megatron engine's `forward_step` on a `GPTModel`, with every output switched on."""
    from tensordict import TensorDict
    from verl.trainer.distillation.losses import compute_topk_loss
    from verl.utils import tensordict_utils

    model, ids = gpt(tied=True), batch(0)["input_ids"]
    # Without Transformer Engine, attention takes no padding mask. The padding comes last.
    causal = {"attention_mask": batch(0)["attention_mask"]}
    model.register_forward_pre_hook(lambda _, args, given: (args, given | causal), with_kwargs=True)

    teacher = (2 * torch.randn(*ids.shape, CLASSES)).cuda().log_softmax(-1).topk(12)
    fields = {"input_ids": ids, "loss_mask": ids >= 0}
    fields |= {"teacher_logprobs": teacher.values, "teacher_ids": teacher.indices}
    data = TensorDict({name: jagged(x[0], x[1, :4]) for name, x in fields.items()}, batch_size=[2])
    wanted = ["calculate_entropy", "calculate_sum_pi_squared", "distillation_use_topk"]
    tensordict_utils.assign_non_tensor(data, temperature=0.7, **dict.fromkeys(wanted, True))
    distillation = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=clamp))
    top_k = partial(compute_topk_loss, SimpleNamespace(strategy="megatron"), distillation)
    output = megatron_step(model, data, top_k, entropy_from_logits_with_chunking=chunked)
    output = {name: each.values() for name, each in output.items()}
    oracle.backward([output[name] for name in ("log_probs", "entropy", "distillation_losses")])
    return output, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("chunked, clamp", [(False, None), (True, -4.0)])
@on_ranks(4)
def test_the_megatron_engines_step(ranks, chunked, clamp):
    with parallel():
        stock = engine_step(chunked, clamp)
        with rerouted() as seen:
            ours = engine_step(chunked, clamp)
    assert seen.passes == 3 + 1 + 2 + 1  # the squares, the entropy, the top k, the label
    assert len(ours[0]) == 8 and ours[0]["overlap_count"].any()
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=2e-5)


PROMPTS, RESPONSES = [4, 2], [3, 2]


def rollout(nested=True, seed=3, **settings):
    from tensordict import TensorDict
    from verl.utils import tensordict_utils

    torch.manual_seed(seed)
    rows = [
        torch.randint(3, models.CLASSES // 2, (a + b,))
        for a, b in zip(PROMPTS, RESPONSES, strict=True)
    ]
    fields = {
        "input_ids": jagged(*rows),
        "position_ids": jagged(*(torch.arange(len(x)) for x in rows)),
    }
    fields["loss_mask"] = jagged(*(torch.ones(n) for n in RESPONSES))
    if nested:
        fields["prompts"], fields["responses"] = (
            jagged(*map(torch.ones, n)) for n in (PROMPTS, RESPONSES)
        )
    else:
        fields |= {"prompts": torch.ones(2, 4), "responses": torch.ones(2, 3)}
        fields["attention_mask"] = torch.tensor([[1] * 7, [0, 0, 1, 1, 1, 1, 0]])
    data = TensorDict(fields, batch_size=[2])
    tensordict_utils.assign_non_tensor(data, temperature=0.7, calculate_entropy=True, **settings)
    return data


def fsdp_step(fused, **settings):
    """What verl's losses read of the FSDP engine's `forward_step`, and the gradients."""
    from verl.models.transformers.monkey_patch import patch_forward_with_backends
    from verl.utils import torch_functional
    from verl.workers.engine.fsdp import transformer_impl
    from verl.workers.utils.padding import no_padding_2_padding

    torch.manual_seed(0)
    engine = object.__new__(transformer_impl.FSDPEngineWithLMHead)
    engine.module, read = models.tiny("llama"), {}
    engine.use_ulysses_sp, engine.pad_to_length, engine._autocast_dtype = (
        False,
        False,
        torch.float32,
    )
    engine.engine_config = SimpleNamespace(
        entropy_checkpointing=False, entropy_from_logits_with_chunking=False
    )
    engine.compute_entropy_from_logits = torch.compile(
        torch_functional.entropy_from_logits, backend="aot_eager", dynamic=True
    )
    engine.get_data_parallel_group = lambda: None
    data = rollout(use_fused_kernels=fused, calculate_sum_pi_squared=not fused, **settings)

    def loss_function(model_output, data, dp_group):
        read.update({name: no_padding_2_padding(x, data) for name, x in model_output.items()})
        return (read["log_probs"].exp() + read["entropy"]).sum(), {}

    with (
        mock.patch.object(type(engine.module), "forward", type(engine.module).forward),
    ):
        patch_forward_with_backends(engine.module, fused, "triton")
        engine.forward_step(data, loss_function, False)[0].backward()
    return read, [each.grad for each in engine.module.parameters()]


@pytest.mark.parametrize("packed, nested", [(True, True), (True, False), (False, True)])
def test_the_fsdp_engines_step(packed, nested):
    settings = {"use_remove_padding": packed, "nested": nested}
    stock = fsdp_step(False, **settings)
    with rerouted():
        torch.testing.assert_close(fsdp_step(False, **settings), stock, rtol=1e-4, atol=2e-5)
        del stock[0]["sum_pi_squared"]
        for skip, rows in [(False, 11), (True, sum(RESPONSES))] * packed:  # verl's head needs that
            use_fused_loss(skip_prompts=skip)
            with watching.watched(models.CLASSES) as seen:
                torch.testing.assert_close(fsdp_step(True, **settings), stock, rtol=1e-4, atol=2e-5)
            assert seen.most_rows == rows


def trained_by_the_fsdp_engine(ranks, folder, strategy, backend):
    """Each step's losses and gradient norm, and the final weights, of an engine that verl built."""
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
    from verl.workers.utils.padding import no_padding_2_padding

    def loss_function(model_output, data, dp_group):
        logprob, entropy = (
            no_padding_2_padding(model_output[name], data) for name in ("log_probs", "entropy")
        )
        return -(logprob + 0.1 * entropy).sum() / 5, {}

    model = HFModelConfig(
        path=folder,
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        use_fused_kernels=(fused := backend is not None),
        fused_kernel_options={"impl_backend": backend},
    )
    float32 = dict.fromkeys(["param_dtype", "reduce_dtype", "buffer_dtype"], "fp32")
    sharding = FSDPEngineConfig(strategy=strategy, mixed_precision=float32, use_torch_compile=False)
    optimizer = FSDPOptimizerConfig(
        lr=0.01, clip_grad=0.5, total_training_steps=3, override_optimizer_config={"eps": 1e-3}
    )
    engine, log = FSDPEngineWithLMHead(model, sharding, optimizer, CheckpointConfig()), []
    llama = sys.modules["transformers"].LlamaForCausalLM
    with mock.patch.object(llama, "forward", llama.forward):  # verl replaces it for good
        engine.initialize()
        for step in range(3):
            settings = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
            data = rollout(seed=4 * step + ranks.rank, use_fused_kernels=fused, **settings)
            with engine.train_mode():
                output = engine.train_batch(data, loss_function)
            log.append([*output["loss"], float(output["metrics"]["grad_norm"])])
    assert log[0][-1] > 0.5  # so it clips
    return log, weights_of(engine.module)


@cases("strategy, tied", [("fsdp", False), ("fsdp2", False)], [("fsdp2", True)])
@on_ranks(4)
def test_training_in_the_fsdp_engine(ranks, strategy, tied):
    model = models.tiny("llama", "cpu", tie_word_embeddings=tied)
    with shared_folder(ranks) as folder, own_groups():
        model.save_pretrained(folder)
        ranks.gather(None)
        stock = trained_by_the_fsdp_engine(ranks, folder, strategy, None)
        for backend in (None, "torch", "triton"):
            with rerouted():
                ours = trained_by_the_fsdp_engine(ranks, folder, strategy, backend)
            torch.testing.assert_close(ours, stock, rtol=1e-4, atol=2e-5)


@on_ranks(4)
def test_the_megatron_engines_fused_head_multiplies_only_responses(ranks):
    from verl.models.mcore.model_forward_fused import patch_fused_forward
    from verl.workers.utils.padding import no_padding_2_padding

    def step(skip):
        use_fused_loss(skip_prompts=skip)
        model, data = gpt(tied=True, sequence_parallel=True), rollout(use_fused_kernels=True)
        patch_fused_forward(model)
        # Without Transformer Engine there is no packed attention, so the two sequences are one.
        causal = {"packed_seq_params": None, "position_ids": torch.arange(12).cuda()[None] % 6}
        model.register_forward_pre_hook(
            lambda _, args, given: (args, given | causal), with_kwargs=True
        )
        with watching.watched(CLASSES, 2) as seen:
            output = megatron_step(
                model, data, None, use_fused_kernels=True, use_remove_padding=True
            )
        return {name: no_padding_2_padding(x, data) for name, x in output.items()}, seen.most_rows

    with parallel(), rerouted():
        (every, all_rows), (own, rows) = step(False), step(True)
    assert (all_rows, rows) == (12, sum(RESPONSES))
    torch.testing.assert_close(own, every)


@on_ranks(4)
def test_the_sum_of_squares_at_any_scale(ranks):
    from verl.utils.megatron import tensor_parallel

    scales = torch.tensor([1.0, 10, 1e3, 1e8]).view(4, 1)
    logits = (torch.randn(3, 4, CLASSES) * scales + 5 * scales).cuda()
    with parallel() as state, rerouted():
        own = logits.chunk(2, -1)[state.get_tensor_model_parallel_rank()].requires_grad_()
        result = tensor_parallel.vocab_parallel_sum_pi_squared(own)
        result.sum().backward()
        exact = logits.double().requires_grad_()
        (expected := exact.softmax(-1).square().sum(-1)).sum().backward()
        grad = exact.grad.chunk(2, -1)[state.get_tensor_model_parallel_rank()]
    torch.testing.assert_close(
        (result, own.grad), (expected.float(), grad.float()), rtol=2e-6, atol=1e-6
    )


@on_ranks(4)
def test_a_teacher_with_more_classes(ranks):
    from verl.trainer.distillation.megatron import losses

    logits, teacher = torch.randn(1, 5, CLASSES), torch.randn(1, 5, CLASSES + 30).log_softmax(-1)
    logits, arguments = logits.cuda(), (*teacher.cuda().topk(6), -9.0)
    assert (arguments[1] >= CLASSES).any()

    def run(rank):
        own = logits.chunk(2, -1)[rank].clone().requires_grad_()
        results = losses._VocabParallelKLDivergence.apply(own * 1, *arguments)
        results[0].sum().backward()
        return *results, own.grad

    with parallel() as state:
        stock = run(state.get_tensor_model_parallel_rank())
        with rerouted():
            torch.testing.assert_close(run(state.get_tensor_model_parallel_rank()), stock)


@pytest.mark.parametrize("whose", ["verl", "megatron"])
@on_ranks(4)
def test_batch_invariant_modes(ranks, whose):
    from verl.utils.kernel import linear_cross_entropy as head
    from verl.utils.megatron import tensor_parallel

    logits, labels, alone = watching.invariant_batch(CLASSES)
    of_verl = environment({"VLLM_BATCH_INVARIANT": "1"})
    with (
        parallel() as state,
        rerouted(),
        of_verl if whose == "verl" else megatrons_batch_invariant_mode(),
    ):
        shard = logits.chunk(2, -1)[state.get_tensor_model_parallel_rank()]
        assert torch.equal(
            tensor_parallel.vocab_parallel_log_probs_from_logits(shard, labels), alone
        )
        with (
            mock.patch.object(head.LinearCrossEntropy, "apply") as own_kernel,  # on tensor cores
            pytest.warns(match="the head is verl's own"),
        ):
            assert head.linear_cross_entropy(logits, shard, labels) is own_kernel.return_value
        own_kernel.assert_called_once_with(logits, shard, labels, 1.0, "none", None)


def in_float64(logits, labels, temperature):
    logprob, _, entropy, _ = oracle.token_stats(
        logits.double(), labels, temperature=temperature, entropy=True
    )
    return logprob.flatten().float(), entropy.flatten().float()


def check_same_gradients(results, expected, model, stock):
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)
    oracle.backward(results), oracle.backward(expected)
    grads = [[each.grad for each in either.parameters()] for either in (model, stock)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=5e-5)


@on_ranks(4)
def test_the_fused_forward_of_a_megatron_model(ranks):
    """The emulator cannot run verl's kernel, so the model's gathered logits are the yardstick."""
    from verl.models.mcore.model_forward_fused import patch_fused_forward

    with parallel():
        model, stock = (gpt(tied=True, sequence_parallel=True) for _ in range(2))
        given = batch(0)
        labels = given.pop("labels").t().contiguous()
        logits = stock(**given, runtime_gather_output=True).transpose(0, 1)
        patch_fused_forward(model)
        with rerouted(), in_small_chunks(), watching.fused(CLASSES, 2):
            output = model(**given, labels=labels, temperature=0.7)
        results = output.log_probs, output.entropy
        check_same_gradients(results, in_float64(logits, labels, 0.7), model, stock)


def test_the_fused_forward_of_a_transformers_model():
    from verl.models.transformers.dense_common import forward_with_triton_backend

    (model, stock), ids = models.twins(), models.inputs()["input_ids"]
    with rerouted(), in_small_chunks(), models.fused():
        output = forward_with_triton_backend(model, ids, temperature=0.7, return_dict=True)
    expected = in_float64(stock(ids).logits, ids.roll(-1, -1), 0.7)
    check_same_gradients((output.log_probs, output.entropy), expected, model, stock)


def test_the_heads_reductions_and_a_missing_label():
    from verl.utils.kernel import linear_cross_entropy as module

    hidden, weight = torch.randn(1, 5, 8).cuda(), torch.randn(models.CLASSES, 8).cuda()
    labels = torch.tensor([[3, -100, 0, 8, 1]]).cuda()
    logprob, entropy = in_float64(hidden @ weight.T, labels.clamp(min=0), 2.0)
    logprob[1] = 0
    with rerouted():
        for reduction, expected in {
            "none": logprob,
            "sum": logprob.sum(),
            "Mean": logprob.mean(),
        }.items():
            results = module.linear_cross_entropy(hidden, weight, labels, 2.0, reduction)
            torch.testing.assert_close(results, (expected, entropy))
        with pytest.raises(ValueError, match="reduction"):
            module.linear_cross_entropy(hidden, weight, labels, 2.0, "max")


def test_the_head_keeps_float32_logits_as_verls_kernel_does():
    from verl.utils.kernel import linear_cross_entropy as module

    hidden, weight = 4 * torch.randn(1, 5, 8).bfloat16(), torch.randn(9, 8).bfloat16()
    hidden, weight, labels = hidden.cuda(), weight.cuda(), torch.randint(9, (1, 5)).cuda()
    with rerouted():
        results = module.linear_cross_entropy(hidden, weight, labels, 2.0)
    expected = in_float64(hidden.double() @ weight.double().T, labels, 2.0)
    torch.testing.assert_close(results, tuple(expected))


def test_every_holder_is_rerouted_under_any_name():
    with restoring():
        from verl.utils.megatron import tensor_parallel
        from verl.workers.engine.megatron import transformer_impl

        mine = type(sys)("mine")
        mine.entropy = original = tensor_parallel.vocab_parallel_entropy
        with mock.patch.dict(sys.modules, mine=mine), watching.quiet():
            use_fused_loss(), use_fused_loss()
        assert original is not mine.entropy is transformer_impl.vocab_parallel_entropy
        holders = [m for name, m in sys.modules.items() if name.startswith("verl.models.mcore")]
        heads = [m.linear_cross_entropy for m in holders if "linear_cross_entropy" in vars(m)]
        assert heads and all(each.__module__.startswith("shardloss") for each in heads)


def test_another_release_is_not_passed_over_in_silence():
    def masked(vocab_parallel_logits, mask):
        pass

    with restoring():
        from verl.utils.kernel import linear_cross_entropy as head
        from verl.utils.megatron import tensor_parallel

        original = head.linear_cross_entropy
        for text, changed in [("is gone", None), ("has the new argument `mask`", masked)]:
            patch = mock.patch.object(tensor_parallel, "vocab_parallel_entropy", changed)
            with patch, pytest.raises(RuntimeError, match=f"vocab_parallel_entropy {text}"):
                use_fused_loss()
            assert head.linear_cross_entropy is original
        broken = mock.patch.dict(sys.modules, {tensor_parallel.__name__: None})
        with broken, pytest.warns(match="tensor_parallel, which does not import"):
            use_fused_loss()
        assert head.linear_cross_entropy is not original


def test_a_release_that_has_gained_an_argument():
    with restoring():
        from verl.utils import torch_functional as module

        logits, labels = (each.cuda() for each in oracle.batch(4, 9, ignored=0))
        with mock.patch.object(module, "logprobs_from_logits", lambda labels, logits, cap=0: None):
            use_fused_loss()
            found = module.logprobs_from_logits(labels, logits, cap=0)
            with pytest.raises(RuntimeError, match="its new argument `cap`"):
                module.logprobs_from_logits(labels, logits, 30)
            adapter._applied.close()
    torch.testing.assert_close(found, shardloss.token_stats(logits, labels).logprob)


def test_it_logs_one_line_or_says_why_it_is_off():
    with restoring(), logged() as records:
        from verl.utils import torch_functional
        from verl.workers.engine.fsdp import transformer_impl

        use_fused_loss()
        fsdp_step(False, use_remove_padding=True), fsdp_step(False, use_remove_padding=True)
        assert records == [(logging.INFO, "shardloss: the verl adapter is on")]
        with (
            mock.patch.object(transformer_impl, "logprobs_from_logits", others_logprobs),
            mock.patch.object(torch_functional, "calculate_sum_pi_squared_from_logits", squares),
            pytest.warns(match="the verl adapter did not run"),
        ):
            fsdp_step(False, use_remove_padding=True)
    assert records[1][0] == logging.WARNING


def others_logprobs(logits, labels, **_):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def squares(logits):
    return logits.softmax(-1).square().sum(-1)


@pytest.mark.parametrize("switch, owner", [("0", "verl"), ("1", "shardloss")])
def test_as_a_plugin_of_each_worker(tmp_path, switch, owner):
    script = f"""
from verl.workers.engine.megatron.transformer_impl import vocab_parallel_entropy
from verl.workers.engine.fsdp.transformer_impl import logprobs_from_logits
for each in (vocab_parallel_entropy, logprobs_from_logits):
    assert each.__module__.startswith("{owner}")
"""
    settings = os.environ | {"SHARDLOSS_VERL": switch}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, check=True)


def test_a_plugin_that_fails_stops_the_process():
    plugin = "shardloss.integrations.verl._plugin"
    failing = mock.patch(
        "shardloss.integrations.verl.use_fused_loss", side_effect=RuntimeError("gone")
    )
    with (
        failing,
        mock.patch.dict(os.environ, SHARDLOSS_VERL="1"),
        pytest.raises(SystemExit, match="gone"),
    ):
        runpy.run_module(plugin)
