"""Short runs of transformers' `Trainer`."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

import oracle
from backends import DEVICE, GPU
from hugging_face import launched, on_one_device
from models import CLASSES

STEPS = 4
FSDP1 = {"fsdp": True, "fsdp_config": {"version": 1}, "save_strategy": "no"}
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}, "save_strategy": "no"}


def examples(count):
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(3, CLASSES, (count, 7), generator=generator)
    labels = ids.masked_fill(torch.rand(count, 7, generator=generator) < 0.3, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]


def trainer(model, folder, compute_metrics=None, every_gpu=False, callbacks=None, **changes):
    import transformers

    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        "optim": "sgd",
        "learning_rate": 0.3,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "use_cpu": not GPU,
        "disable_tqdm": True,
        "report_to": "none",
    }
    arguments = transformers.TrainingArguments(str(folder), **settings | changes)
    return transformers.Trainer(
        model,
        arguments if every_gpu else on_one_device(arguments),
        train_dataset=examples(64),
        eval_dataset=examples(8),
        compute_metrics=compute_metrics,
        callbacks=callbacks,
    )


def weights_of(model):
    """On the host, and whole."""
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return [each.detach().to("cpu", copy=True) for each in model.parameters()]
    return [oracle.whole(each.detach().to(DEVICE)).cpu() for each in model.parameters()]


def trained(model, folder, watch, resume=None, ranks=None, **changes):
    """The logged figures and the final weights."""
    with launched(ranks):
        run = trainer(model, folder, **changes)
        with watch:
            run.train(resume_from_checkpoint=resume)
        log = {
            f"{name} {entry['step']}": float(entry[name])
            for entry in run.state.log_history
            for name in ("loss", "grad_norm", "eval_loss", "eval_accuracy")
            if name in entry
        }
        assert len(log) >= 2 * STEPS + 2 and log["grad_norm 1"] > 0.5  # so it clips
        return log, weights_of(run.model)


def check_same_run(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-5)
