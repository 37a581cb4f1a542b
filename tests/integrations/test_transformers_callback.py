"""`FusedHeadCallback` under `Trainer`. test_frameworks.py has the trainers that build on that."""

import subprocess
import sys

import pytest

from breadth import also_on_gpus
from hugging_face import launched
from launching import shared_folder
from manual import recipe
from models import alike, fused, tiny, twins
from ranks import on_ranks
from shardloss.integrations import transformers as adapter
from trainer_runs import FSDP2, check_same_run, examples, trained, trainer
from watching import CHUNK, quiet

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.trainers


def callback(**options):
    return adapter.FusedHeadCallback(chunk_size=CHUNK, **options)


@also_on_gpus
def test_it_trains_with_its_options(tmp_path):
    model, stock = twins("gemma2")
    check_same_run(
        trained(model, tmp_path, fused(), callbacks=[callback(label_smoothing=0.1)]),
        trained(stock, tmp_path, quiet(), label_smoothing_factor=0.1),
    )


@launched()
def test_an_evaluation_before_any_training(tmp_path):
    run = trainer(tiny("llama"), tmp_path, callbacks=[callback()])
    with fused():
        run.evaluate()


@launched()
def test_added_to_a_trainer_that_exists(tmp_path):
    run = trainer(tiny("llama"), tmp_path, max_steps=1, bf16=True)
    recipe("callback", trainer=run)
    run.train()
    assert run.model.forward.status.has_trained


@launched()
def test_each_model_of_a_model_init(tmp_path):
    arguments = trainer(tiny("llama"), tmp_path, max_steps=1, eval_strategy="no").args
    run = transformers.Trainer(
        args=arguments,
        model_init=lambda: tiny("llama"),
        train_dataset=examples(8),
        callbacks=[callback()],
    )
    for _ in range(2):
        earlier = run.model
        with fused():
            run.train()
        assert run.model is not earlier


@launched()
def test_a_change_before_training_falls_back_as_it_does_without_the_callback(tmp_path):
    run = trainer(tiny("llama"), tmp_path, max_steps=1, callbacks=[callback()])
    run.model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(match="did not run, because a hook"):
        run.train()


@pytest.mark.gpu
@on_ranks(4)
def test_a_head_that_stays_sharded_under_fsdp2(ranks):
    model, stock = alike(tiny, "gemma2", "gemma2")
    with shared_folder(ranks) as folder:
        callbacks = [callback(data_parallel="mean")]
        check_same_run(
            trained(model, folder, quiet(), ranks=ranks, callbacks=callbacks, **FSDP2),
            trained(stock, folder, quiet(), ranks=ranks, **FSDP2),
        )
    assert model.lm_head.data_parallel == "mean"


@launched()
def test_bad_options(tmp_path):
    with pytest.raises(TypeError, match="zloss"):
        callback(zloss=0.1)
    with pytest.raises(ValueError, match="z_loss"):
        trainer(tiny("llama"), tmp_path, callbacks=[callback(z_loss=-1.0)])


def test_transformers_is_imported_only_for_the_callback():
    script = """
import sys
from shardloss.integrations import transformers as adapter
assert "transformers" not in sys.modules and not hasattr(adapter, "FusedHead")
assert issubclass(adapter.FusedHeadCallback, sys.modules["transformers"].TrainerCallback)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
