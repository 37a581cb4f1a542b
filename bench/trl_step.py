"""Times whole steps of TRL's SFTTrainer on a small model, with TRL's head and with ours.

python bench/trl_step.py
python bench/trl_step.py --frozen    # the head gets no gradient, as with LoRA
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import checkout  # noqa: F401

import datasets
import tokenizers
import torch
import transformers
import trl
from torch.utils.flop_counter import FlopCounterMode

from shardloss._bench.memory import peak_bytes
from shardloss._self_check import machine
from shardloss.integrations.trl import use_fused_head

BATCH = 4
# PyTorch's counter leaves out the products that add in place, and both heads have them.
IN_PLACE_PRODUCTS = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}


def make_trainer(args: argparse.Namespace, folder: str) -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": args.vocab, "hidden_size": args.hidden, "num_hidden_layers": args.layers}
    sizes |= {"intermediate_size": 4 * args.hidden, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("llama", **sizes)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
    ids = torch.randint(args.vocab, (BATCH, args.tokens // BATCH)).tolist()
    on_gpu = torch.cuda.is_available()
    settings: dict[str, Any] = {"use_cpu": not on_gpu, "bf16": on_gpu, "report_to": "none"}
    settings |= {"max_length": None, "gradient_checkpointing": False}
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.get_output_embeddings().requires_grad_(not args.frozen)
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, per_device_train_batch_size=BATCH, **settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": ids}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="end"
        ),
    )


class Contender:
    def __init__(self, name: str, trainer: Any) -> None:
        self.name, self.trainer, self.times = name, trainer, list[float]()
        self.batch = next(iter(trainer.get_train_dataloader()))
        self.model, self.optimizer = trainer.accelerator.prepare(
            trainer.model, trainer.create_optimizer()
        )
        trainer.current_gradient_accumulation_steps = 1

    def step(self) -> float:
        begun = time.perf_counter()
        loss = self.trainer.training_step(self.model, dict(self.batch))
        self.optimizer.step()
        self.optimizer.zero_grad()
        value = float(loss)  # waits for the device
        self.times.append(1e3 * (time.perf_counter() - begun))
        return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {"tokens": 1024, "vocab": 65536, "hidden": 256, "layers": 4, "rounds": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--frozen", action="store_true", help="leave the head untrained")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        ours, stock = (make_trainer(args, folder) for _ in range(2))
        use_fused_head(ours)
        contenders = Contender("shardloss", ours), Contender("TRL", stock)
        for each in contenders * (1 + args.rounds):  # in turns, after one step to warm up
            each.step()
        print(f"{machine.device_name(device)}, {torch.get_num_threads()} threads")
        print(f"torch {torch.__version__}, TRL {trl.__version__}, {vars(args)}")
        for each in contenders:
            milliseconds = statistics.median(each.times[1:])
            with peak_bytes(device) as peak:
                loss = each.step()
            with FlopCounterMode(display=False, custom_mapping=IN_PLACE_PRODUCTS) as counter:
                each.step()
            figures = f"{milliseconds:8.0f} ms{peak.bytes >> 20:8} MiB"
            figures += f"{counter.get_total_flops() / 1e9:8.0f} GFLOP"
            print(f"{each.name:10}{figures}, loss {loss:.4f}")


if __name__ == "__main__":
    main()
