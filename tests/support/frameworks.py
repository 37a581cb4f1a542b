"""Jobs of axolotl, ms-swift and LLaMA-Factory on a tiny model, each in processes of its own."""

import json
import os
import random
import subprocess
import sys
from typing import NamedTuple

import torch

from manual import block
from models import CLASSES, tiny
from ranks import LOOPBACK, TIMEOUT_SECONDS, TORCHRUN

WORDS = [f"w{id}" for id in range(CLASSES)]
STEPS = 3
# These trainers would otherwise report their use, or look for models and versions.
OFFLINE = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",
    "WANDB_MODE": "disabled",
}
TRAINING = {
    "max_steps": STEPS,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.2,
    "logging_steps": 1,
    "save_steps": STEPS,
    "eval_steps": STEPS,
    "seed": 1,
    "output_dir": "out",
    "gradient_checkpointing": False,
    "bf16": False,
    "fp16": False,
}
# What ms-swift and LLaMA-Factory pass on to `TrainingArguments`.
ARGUMENTS = TRAINING | {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "optim": "sgd",
    "eval_strategy": "steps",
    "dataloader_num_workers": 0,
    "report_to": "none",
}
# It runs the file or the module that follows it, and keeps shardloss's log.
LOGGING = """
import logging, runpy, sys

if __name__ == "__main__":
    logging.getLogger("shardloss").setLevel(logging.INFO)
    logging.getLogger("shardloss").addHandler(logging.FileHandler("shardloss.log"))
    program = sys.argv.pop(1)
    (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
"""


class Run(NamedTuple):
    figures: dict  # the logged losses and norms
    weights: dict
    log: list  # shardloss's, from all ranks


def _save_model(folder):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    tiny("llama", "cpu").save_pretrained(folder)
    vocabulary = {word: id for id, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w30", "bos_token": "w1", "eos_token": "w2", "unk_token": "w0"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.save_pretrained(folder)


def _save_rows(folder, row):
    """`row` makes one example from a prompt and two answers."""
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS[31:], k=draw.randint(2, 6)))

    lines = [json.dumps(row(text(), text(), text())) for _ in range(40)]
    (folder / "rows.jsonl").write_text("\n".join(lines))


def _alpaca(prompt, answer, rejected):
    return {"instruction": prompt, "output": answer, "chosen": answer, "rejected": rejected}


def _recipe(name, options):
    return block(name).replace("FusedHeadCallback()", f"FusedHeadCallback(**{options})")


def axolotl(folder, options, lora, changes):
    import yaml

    dataset = {"path": "rows.jsonl", "ds_type": "json", "type": "alpaca"}
    dataset |= changes.pop("data", {})
    config = TRAINING | {
        "base_model": "model",
        "datasets": [dataset],
        "dataset_num_proc": 1,
        "dataloader_num_workers": 1,
        "val_set_size": 0.2,
        "sequence_len": 64,
        "micro_batch_size": 2,
        "optimizer": "sgd",
        "warmup_steps": 0,
    }
    if lora:
        config |= {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
    config |= changes
    plugins = block("axolotl") * (options is not None)
    plugins = plugins.replace("]", f", {config.pop('plugin')}]") if "plugin" in config else plugins
    if options:
        config["shardloss"] = options
    _save_rows(folder, _alpaca)
    (folder / "job.yaml").write_text(yaml.dump(config) + plugins)
    return ["axolotl.cli.train", "job.yaml"]


def swift(folder, options, lora, changes):
    config = ARGUMENTS | {
        "model": "model",
        "model_type": "llama",
        "template": "default",
        "dataset": "rows.jsonl",
        "split_dataset_ratio": 0.2,
        "torch_dtype": "float32",
        "tuner_type": "lora" if lora else "full",
        "lora_rank": 2,
        "add_version": False,
        "check_model": False,
    }
    if options is not None:
        (folder / "fused.py").write_text(_recipe("ms-swift", options))
        config |= {"external_plugins": "fused.py", "callbacks": "shardloss"}
    config |= changes
    command = config.pop("command", "sft")

    def row(prompt, answer, rejected):
        worse = {"rejected_response": rejected} if command == "rlhf" else {}
        return {"query": prompt, "response": answer, **worse}

    _save_rows(folder, row)
    flags = [text for key, value in config.items() for text in (f"--{key}", str(value))]
    return [f"swift.cli.{command}", *flags]


def llamafactory(folder, options, lora, changes):
    import yaml

    config = ARGUMENTS | {
        "model_name_or_path": "model",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora" if lora else "full",
        "lora_rank": 2,
        "dataset": "rows",
        "dataset_dir": ".",
        "template": "default",
        "cutoff_len": 32,
        "val_size": 0.2,
    }
    config |= changes
    columns = {"prompt": "instruction", "response": "output"}
    dataset = {"file_name": "rows.jsonl", "columns": columns}
    if config["stage"] == "dpo":
        dataset["ranking"] = True
        columns |= {"chosen": "chosen", "rejected": "rejected"}
    _save_rows(folder, _alpaca)
    (folder / "dataset_info.json").write_text(json.dumps({"rows": dataset}))
    (folder / "job.yaml").write_text(yaml.dump(config))
    (folder / "train.py").write_text(_recipe("llama-factory", options))
    return ["llamafactory.launcher" if options is None else "train.py", "job.yaml"]


def _weights(checkpoint):
    from safetensors.torch import load_file
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    if whole := next(checkpoint.glob("*.safetensors"), None):
        return load_file(whole)
    dcp_to_torch_save(checkpoint / "pytorch_model_fsdp_0", checkpoint / "whole.pt")
    return torch.load(checkpoint / "whole.pt")


def run(trainer, folder, options, lora=False, ranks=1, **changes):
    """Train with the manual's recipe and these options of ours. None gives the stock run."""
    _save_model(folder / "model")
    (folder / "logged.py").write_text(LOGGING)
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launcher, "logged.py", *trainer(folder, options, lora, changes)]
    variables = os.environ | OFFLINE | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    # ms-swift would spread the model over any spare GPUs.
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(ranks)))
    variables["CUDARUN_DEVICES"] = str(ranks)
    variables |= {name: str(folder / "cache") for name in ("HF_HOME", "MODELSCOPE_CACHE")}
    job = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    if job.returncode:
        raise RuntimeError(job.stdout + job.stderr)
    checkpoint = folder / f"out/checkpoint-{STEPS}"
    figures = {
        f"{name} {entry['step']}": float(entry[name])
        for entry in json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
        for name in ("loss", "grad_norm", "eval_loss")
        if name in entry
    }
    return Run(figures, _weights(checkpoint), (folder / "shardloss.log").read_text().splitlines())
