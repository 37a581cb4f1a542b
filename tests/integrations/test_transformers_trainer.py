"""transformers' `Trainer`, beside its run of the stock model."""

import pytest
import torch

from breadth import also_on_gpus, fewer_on_gpus
from hugging_face import launched, loaded_in_parallel
from launching import shared_folder
from models import CLASSES, alike, fused, lora, runnable, switch, tiny, twins
from ranks import on_ranks
from trainer_runs import FSDP1, FSDP2, check_same_run, trained, trainer
from watching import counted_passes, falls_back, quiet

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("peft")
pytestmark = pytest.mark.trainers


@also_on_gpus
@fewer_on_gpus(
    "kind, smoothing",
    [("gemma2", 0.1), ("peft", 0.0)],
    [("llama", 0.0), ("llama", 0.1), ("gemma2", 0.0), ("peft", 0.1)],
)
def test_training_evaluating_and_resuming(tmp_path, kind, smoothing):
    def fresh():
        torch.manual_seed(0)
        return lora(tiny("llama")) if kind == "peft" else tiny(kind)

    def ours():
        return switch(fresh(), label_smoothing=smoothing, eval_logits=False)

    stock = trained(fresh(), tmp_path / "stock", quiet(), label_smoothing_factor=smoothing)
    check_same_run(trained(ours(), tmp_path, fused()), stock)
    check_same_run(trained(ours(), tmp_path, fused(), str(tmp_path / "checkpoint-2")), stock)


@also_on_gpus
def test_metrics_get_their_logits(tmp_path):
    def accuracy(results):
        hits = results.predictions[:, :-1].argmax(-1) == results.label_ids[:, 1:]
        return {"accuracy": hits.mean()}

    model, stock = twins()
    runs = [
        trained(each, tmp_path, quiet(), compute_metrics=accuracy)
        for each in (switch(model), stock)
    ]
    assert "eval_accuracy 4" in runs[0][0]
    check_same_run(*runs)


@also_on_gpus
@launched()
def test_evaluation_for_the_loss_alone_builds_no_logits(tmp_path):
    model, stock = twins()
    run = trainer(switch(model), tmp_path)
    with fused():
        loss = run.evaluate()["eval_loss"]
    assert loss == pytest.approx(trainer(stock, tmp_path).evaluate()["eval_loss"], rel=1e-6)
    assert run.predict(run.eval_dataset).predictions.shape == (8, 7, CLASSES)

    class Reading(type(run)):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            return outputs.logits.new_ones(()), outputs

    run.__class__ = Reading
    assert run.evaluate()["eval_loss"] == 1


@also_on_gpus
@pytest.mark.parametrize("kind", runnable(["gemma2", "mixtral"]))
def test_trainers_own_smoothing_stays_fused_unless_it_drops_a_loss(tmp_path, kind):
    model, stock = twins(kind)
    watch = falls_back(CLASSES, "without labels") if kind == "mixtral" else fused()
    check_same_run(
        trained(switch(model, eval_logits=False), tmp_path, watch, label_smoothing_factor=0.1),
        trained(stock, tmp_path, quiet(), label_smoothing_factor=0.1),
    )
    assert model.loss_function.label_smoothing == 0


@also_on_gpus
def test_mixed_precision(tmp_path):
    """Ours may be no further from the float32 run than twice the stock run is."""
    model, stock, exact = alike(lambda _: tiny("llama"), None, None, None)
    ours = trained(switch(model, eval_logits=False), tmp_path, fused(), bf16=True)
    theirs = trained(stock, tmp_path, quiet(), bf16=True)
    exact = trained(exact, tmp_path, quiet())
    ours, theirs, exact = (
        torch.nn.utils.parameters_to_vector(weights) for _, weights in (ours, theirs, exact)
    )
    assert 0 < (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_one_process_on_every_gpu(tmp_path):
    """Without a launcher, `Trainer` uses `nn.DataParallel`."""
    model, stock = twins()
    with counted_passes() as seen:
        ours = trained(switch(model, eval_logits=False), tmp_path, quiet(), every_gpu=True)
    assert seen.passes > 0
    check_same_run(ours, trained(stock, tmp_path, quiet(), every_gpu=True))


@pytest.mark.gpu
@on_ranks(4)
def test_trainers_own_smoothing_under_fsdp2(ranks):
    """The stock run is DDP's: FSDP2 renames the class, and Trainer then shifts no labels."""
    (model, stock), settings = twins("gemma2"), {"ranks": ranks, "label_smoothing_factor": 0.01}
    with shared_folder(ranks) as folder:
        check_same_run(
            trained(switch(model, eval_logits=False), folder, fused(), **settings, **FSDP2),
            trained(stock, folder, quiet(), **settings),
        )


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, FSDP1, FSDP2], ids=["DDP", "FSDP1", "FSDP2"])
@on_ranks(4)
def test_on_several_ranks(ranks, settings):
    model, stock = twins("gemma2")
    with shared_folder(ranks) as folder:
        check_same_run(
            trained(switch(model, eval_logits=False), folder, fused(), ranks=ranks, **settings),
            trained(stock, folder, quiet(), ranks=ranks, **settings),
        )


@pytest.mark.gpu
@on_ranks(4)
def test_with_transformers_own_tensor_parallelism(ranks):
    model, stock = loaded_in_parallel(ranks, "llama", fsdp_size=2, tp_size=2)
    switch(model, eval_logits=False)
    with shared_folder(ranks) as folder:
        check_same_run(
            trained(model, folder, fused(2, CLASSES + 1), ranks=ranks, save_strategy="no"),
            trained(stock, folder, quiet(), ranks=ranks, save_strategy="no"),
        )


@pytest.mark.gpu
@on_ranks(4)
def test_a_group_is_refused_with_what_to_do(ranks):
    model = switch(tiny("llama"), ranks.group)
    with shared_folder(ranks) as folder, launched(ranks):
        for each in (model, lora(model)):
            with pytest.raises(ValueError, match=r"Trainer cannot.*tp_size.*without a group"):
                trainer(each, folder)
