"""`use_fused_head(data_parallel=...)` in real training loops, beside the stock model's."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import backends
import model_zoo
import oracle
from backends import DEVICE
from breadth import also_on_gpus, cases, fewer_on_gpus
from hugging_face import launched
from launching import shared_folder
from manual import recipe
from models import CLASSES, SIZES, alike, check_same_step, lora, tiny, twins
from ranks import counted_collectives, on_ranks
from shardloss.integrations.transformers import clip_grad_norm_, token_stats, use_fused_head
from trainer_runs import FSDP2, check_same_run, trained, trainer
from watching import quiet

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("peft")
pytestmark = pytest.mark.trainers

FLOAT32, BFLOAT16 = MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@contextmanager
def never_whole(model):
    """No rank may make whole logits, or a tensor of the whole weight's shape.

    FSDP rightly gathers an embedding of that shape if it is not tied.
    """
    shapes = set()

    class CommDebugMode(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            result = op(*args, **(kwargs or {}))
            real = (x for x in tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta)
            shapes.update(each.shape for each in real if each.dim() > 1)
            return result

    with quiet(), CommDebugMode():
        yield
    config = getattr(model, "module", model).config
    if not config.tie_word_embeddings:
        shapes.discard((CLASSES, config.hidden_size))
    assert shapes and not [shape for shape in shapes if CLASSES in shape]


def own_batch(ranks, step):
    """The lengths differ, and at step 1 the last rank counts no token."""
    generator = torch.Generator().manual_seed(10 * step + ranks.rank)
    ids = torch.randint(3, CLASSES, (2, 5 + ranks.rank), generator=generator)
    ids[0, 1] = SIZES["pad_token_id"]
    ignored = 1 if (step, ranks.rank) == (1, ranks.world - 1) else 0.3
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < ignored, -100)
    return {"input_ids": ids.to(DEVICE), "labels": labels.to(DEVICE)}


def train(ranks, model, clip=torch.nn.utils.clip_grad_norm_):
    optimizer, log = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, foreach=False), []
    for step in range(3):
        for part, count in enumerate([None, 20]):  # a mean of its own, and a share of all tokens'
            loss = model(**own_batch(ranks, 2 * step + part), num_items_in_batch=count).loss
            loss.backward()
            log.append(loss.detach())
        log.append(oracle.whole(clip(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    assert log[2] > 0.5  # so it clips
    return log


def weights(model):
    return torch.cat([oracle.whole(each.detach()).flatten() for each in model.parameters()])


def ours_under_fsdp(model, mesh, policy=FLOAT32):
    recipe("transformers fsdp", model=model, mesh=mesh, policy=policy)
    return model


def stock_under_fsdp(model, mesh, policy=FLOAT32):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


@pytest.mark.gpu
@cases("kind, shape", [("phi", None), ("gemma2", (2, 2))], [("gemma2", None)])
@on_ranks(4)
def test_it_trains_like_stock_fsdp2(ranks, kind, shape):
    (model, stock), mesh = twins(kind), ranks.mesh(DEVICE, shape)
    ours_under_fsdp(model, mesh).gradient_checkpointing_enable()
    with never_whole(model):
        log = train(ranks, model)
    theirs = train(ranks, stock_under_fsdp(stock, mesh))
    check_same_run([log, weights(model)], [theirs, weights(stock)])


@pytest.mark.gpu
@pytest.mark.skipif(not backends.GPU, reason="a CPU waits for no device")
@on_ranks(2)
def test_a_tied_model_waits_little_more_than_the_stock_one(ranks):
    (model, stock), mesh, counts = twins("gemma2"), ranks.mesh(), []
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for each in (ours_under_fsdp(model, mesh), stock_under_fsdp(stock, mesh)):
        batch = own_batch(ranks, 0)
        for _ in range(2):  # the first step sets FSDP up
            with backends.counted_waits() as waits:
                each(**batch).loss.backward()
        counts.append(len(waits))
    assert counts[1] < counts[0] <= counts[1] + 2 + 3, counts  # the head, the embedding


@pytest.mark.gpu
@on_ranks(4)
def test_the_head_on_a_smaller_group_than_the_body(ranks):
    (model, stock), mesh = twins("gemma2"), ranks.mesh()
    use_fused_head(model, ranks.mesh(DEVICE, (2, 2)), data_parallel="mean")
    fully_shard(model, mesh=mesh, ignored_params={model.lm_head.weight})
    log, theirs = train(ranks, model, clip_grad_norm_), train(ranks, stock_under_fsdp(stock, mesh))
    check_same_run([log, weights(model)], [theirs, weights(stock)])


@pytest.mark.gpu
@on_ranks(2)
def test_mixed_precision_with_float32_master_weights(ranks):
    """The scale of this embedding, the root of 24, is not exact in bfloat16."""
    models, mesh = alike(lambda _: tiny("gemma2", hidden_size=24), *"abc"), ranks.mesh()
    ours, stock = (
        wrap(model, mesh, BFLOAT16)
        for wrap, model in zip((ours_under_fsdp, stock_under_fsdp), models, strict=False)
    )
    with torch.no_grad():
        ids = own_batch(ranks, 0)["input_ids"]
        logits = [model.eval()(ids).logits for model in (ours, stock)]
    torch.testing.assert_close(*logits)
    for model in (ours, stock, exact := stock_under_fsdp(models[2], mesh)):
        model.reshard()
        train(ranks, model.train())
    assert ours.lm_head.weight.dtype == torch.float32
    errors = [(weights(model) - weights(exact)).norm() for model in (ours, stock)]
    assert 0 < errors[0] < 2 * errors[1]


@pytest.mark.gpu
@on_ranks(2)
def test_float16_weights_under_a_bfloat16_policy(ranks):
    """FSDP does not cast the head, and the head takes no such pair of dtypes."""
    mesh, batch, grads = ranks.mesh(), own_batch(ranks, 0), []
    ours, stock, exact = alike(lambda _: tiny("phi").half(), *"abc")
    for model in (
        ours_under_fsdp(ours, mesh, BFLOAT16),
        stock_under_fsdp(stock, mesh, BFLOAT16),
        stock_under_fsdp(exact.float(), mesh),
    ):
        with quiet():
            model(**batch).loss.backward()
        grads.append(torch.cat([oracle.whole(p.grad).flatten() for p in model.parameters()]))
    assert ours.lm_head.weight.grad.dtype == torch.float16
    assert 0 < (grads[0] - grads[2]).norm() < 2 * (grads[1] - grads[2]).norm()


@also_on_gpus
@fewer_on_gpus("kind", ["gemma2", "lm_head"], ["q_proj"])
@on_ranks(2)
def test_beside_ddp(ranks, kind):
    models = twins("gemma2")
    use_fused_head(models[0], ranks.group, data_parallel="mean")
    if kind != "gemma2":
        models = alike(lambda each: lora(each, target_modules=["v_proj", kind]), *models)
    model, stock = (DistributedDataParallel(each, process_group=ranks.group) for each in models)
    with quiet() if kind == "lm_head" else never_whole(model):  # LoRA's factor is whole
        log = train(ranks, model, clip_grad_norm_)
    check_same_run([log, weights(model)], [train(ranks, stock), weights(stock)])


@pytest.mark.gpu
@on_ranks(4)
def test_evaluation_and_generation_with_uneven_batches(ranks):
    model, stock = (each.eval() for each in twins("gemma2"))
    use_fused_head(model, ranks.group, data_parallel="mean")
    batches = [own_batch(ranks, step) for step in (0, 2, 3)][: ranks.rank]
    losses = recipe("uneven evaluation", model=model, batches=batches, device=DEVICE)["losses"]
    torch.testing.assert_close(losses, [stock(**batch).loss for batch in batches])
    batch = own_batch(ranks, 0)
    options = {"max_new_tokens": 2 + 2 * ranks.rank, "do_sample": False, "eos_token_id": None}
    texts = [each.generate(batch["input_ids"], **options) for each in (model, stock)]
    assert torch.equal(*texts)
    logprob = token_stats(model, **batch).logprob
    torch.testing.assert_close(-logprob.sum(), stock(**batch, num_items_in_batch=1).loss)


@also_on_gpus
@on_ranks(2)
def test_whisper_generates_from_recordings_of_different_lengths(ranks):
    stock = model_zoo.build("WhisperForConditionalGeneration", max_source_positions=8)
    settings = vars(stock.to(DEVICE).eval().generation_config)
    settings.update(no_timestamps_token_id=CLASSES - 9, begin_suppress_tokens=None, max_length=6)
    settings["_from_model_config"] = False
    model = copy.deepcopy(stock)
    use_fused_head(model, ranks.group, data_parallel="mean")
    recording = torch.randn(1, stock.config.num_mel_bins, 16 * (1 + 3 * ranks.rank), device=DEVICE)
    steps = []
    model.proj_out.register_forward_pre_hook(lambda *_: steps.append(None))
    texts = [each.generate(recording, return_timestamps=True) for each in (model, stock)]
    assert torch.equal(*texts)
    assert len(set(ranks.gather(len(steps)))) == 2


@also_on_gpus
@on_ranks(2)
def test_generation_gathers_the_head_once_even_with_an_assistant(ranks):
    (model, stock), (assistant, _) = (twins(kind) for kind in ("gemma2", "phi"))
    ids = own_batch(ranks, 0)["input_ids"][1:]
    options = {"max_new_tokens": 2 + 5 * ranks.rank, "do_sample": False, "eos_token_id": None}
    expected = stock.eval().generate(ids, **options)
    for each in (model, assistant):
        use_fused_head(each.eval(), ranks.group, data_parallel="mean")
    with quiet(), counted_collectives() as collectives:
        assert torch.equal(model.generate(ids, **options), expected)
    assert len(collectives) == 1
    assert torch.equal(model.generate(ids, assistant_model=assistant, **options), expected)
    assert isinstance(model.lm_head.weight, DTensor) and isinstance(assistant.lm_head.bias, DTensor)


@pytest.mark.gpu
@on_ranks(4)  # transformers keeps the default group in step
def test_generation_under_fsdps_mixed_precision(ranks):
    models, mesh = alike(lambda _: tiny("gemma2", hidden_size=24).eval(), *"ab"), ranks.mesh()
    ids = own_batch(ranks, 0)["input_ids"]
    options = {"max_new_tokens": 2 + 2 * ranks.rank, "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours = ours_under_fsdp(models[0], mesh, BFLOAT16).generate(ids, **options)
    stock = stock_under_fsdp(models[1], mesh, BFLOAT16).generate(ids, synced_gpus=True, **options)
    torch.testing.assert_close(ours.logits, stock.logits)


@also_on_gpus
@on_ranks(2)
def test_whole_logits_have_the_stock_gradients(ranks):
    mesh, (model, stock) = ranks.mesh(), (each.eval() for each in twins("phi"))
    pair = ours_under_fsdp(model, mesh), stock_under_fsdp(stock, mesh)
    check_same_step(*pair, quiet(), **own_batch(ranks, 0))


@on_ranks(2)
def test_compiled_copied_and_pickled(ranks):
    torch.compiler.reset()
    model, stock = twins("gemma2")
    use_fused_head(model, ranks.mesh(), data_parallel="mean")
    batch = own_batch(ranks, 0)
    compiled = torch.compile(model, backend="aot_eager")
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        loss = each(**batch).loss
        loss.backward()
        torch.testing.assert_close(loss, stock(**batch).loss)


@pytest.mark.gpu
@on_ranks(4)
def test_a_stock_model_loads_the_checkpoint_on_other_ranks(ranks):
    model, whole = tiny("gemma2"), StateDictOptions(full_state_dict=True)
    train(ranks, ours_under_fsdp(model, ranks.mesh()))
    state, pair = get_model_state_dict(model, options=whole), ranks.mesh(DEVICE, (2, 2))["b"]
    with shared_folder(ranks) as folder:
        dcp.save(get_model_state_dict(model), checkpoint_id=f"{folder}/sharded")
        model.save_pretrained(folder, state_dict=dict(state))
        ranks.gather(None)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded.to(DEVICE).state_dict(), state, rtol=0, atol=0)
        for wrap in (stock_under_fsdp, ours_under_fsdp):
            other = wrap(tiny("gemma2"), pair)
            shards = get_model_state_dict(other)
            dcp.load(shards, checkpoint_id=f"{folder}/sharded")
            set_model_state_dict(other, shards)
            assert torch.equal(weights(other), weights(model))


def _switched(model, group=None):
    use_fused_head(model, group, data_parallel="mean", eval_logits=False)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["tied", "a mesh", "rank 0 loads", "peft"])
@on_ranks(4)
def test_trainer_with_fsdp2(ranks, case):
    def fresh():
        torch.manual_seed(0)
        model = tiny(
            "llama" if case in ("a mesh", "peft") else "gemma2",
            DEVICE if case == "a mesh" else "cpu",
        )
        return lora(model, modules_to_save=["lm_head"]) if case == "peft" else model

    def ours():
        model = fresh()
        if case == "rank 0 loads" and ranks.rank:
            model.lm_head.weight.data.fill_(torch.nan)
        return _switched(model, ranks.mesh() if case == "a mesh" else None)

    config = {"version": 2, "cpu_ram_efficient_loading": case == "rank 0 loads"}
    settings = {"ranks": ranks, "fsdp": True, "fsdp_config": config}
    if case == "tied":  # it is resumed, and PyTorch cannot load an optimizer that has no state
        settings |= {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
    with shared_folder(ranks) as folder:
        stock = trained(fresh(), folder, quiet(), save_strategy="no", **settings)
        check_same_run(trained(model := ours(), folder, quiet(), **settings), stock)
        with never_whole(model):
            model.train()(**own_batch(ranks, 0)).loss.backward()
        if case == "tied":
            resumed = trained(ours(), folder, quiet(), f"{folder}/checkpoint-2", **settings)
            check_same_run(resumed, stock)
            loaded = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-4")
            check_same_run([each.detach() for each in loaded.parameters()], stock[1])


@pytest.mark.gpu
@on_ranks(4)
def test_a_call_after_the_trainer_is_made_with_mixed_precision(ranks):
    runs = []
    for switches, bf16 in [(True, True), (False, True), (False, False)]:
        torch.manual_seed(0)
        with shared_folder(ranks) as folder, launched(ranks), quiet():
            run = trainer(tiny("gemma2", "cpu"), folder, bf16=bf16, **FSDP2)
            if switches:
                recipe("transformers fsdp trainer", model=run.model)
            run.train()
            run.model.reshard()
            runs.append(weights(run.model))
    assert 0 < (runs[0] - runs[2]).norm() < 2 * (runs[1] - runs[2]).norm()


@pytest.mark.gpu
@on_ranks(4)
def test_mistakes(ranks):
    model, batch = _switched(tiny("gemma2"), ranks.group), own_batch(ranks, 0)
    with pytest.raises(ValueError, match="differ in the kind of call"), torch.no_grad():
        model(**batch if ranks.rank else {"input_ids": batch["input_ids"]})
    with pytest.raises(IndexError, match="those of rank 0 go from"):
        model(batch["input_ids"] + CLASSES * (ranks.rank == 0))
    refused = pytest.raises(ValueError, match="only with FSDP2")
    with shared_folder(ranks) as folder, launched(ranks), refused:
        trainer(model, folder)
    with pytest.warns(UserWarning, match="holds its whole head.*no mesh"):
        _switched(tiny("llama"))(**batch)
    for text, wrap in [("before FSDP", fully_shard), ("before DDP", DistributedDataParallel)]:
        with pytest.raises(ValueError, match=text):
            _switched(wrap(tiny("llama")), ranks.group)
    cube = DeviceMesh(DEVICE, torch.arange(4).view(1, 2, 2))
    with pytest.raises(ValueError, match="dimensions"):
        _switched(tiny("llama"), cube)
