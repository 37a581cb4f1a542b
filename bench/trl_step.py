"""Times whole steps of TRL's SFTTrainer on a small model, with TRL's head and with ours.

python bench/trl_step.py
python bench/trl_step.py --frozen    # the head gets no gradient, as with LoRA
"""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable

from checkout import parser_for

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
SIZES = {"tokens": 1024, "vocab": 65536, "hidden": 256, "layers": 4, "rounds": 5}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# PyTorch's counter leaves out the matmuls that add in place, and both heads have them.
IN_PLACE_MATMULS = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}


def make_step(args: argparse.Namespace, folder: str, fused: bool) -> Callable[[], float]:
    """Return a function that takes a step of a new trainer, and returns its loss."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=args.vocab,
        hidden_size=args.hidden,
        intermediate_size=4 * args.hidden,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.requires_grad_(not args.frozen)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    ids = torch.randint(args.vocab, (BATCH, args.tokens // BATCH)).tolist()
    settings = trl.SFTConfig(
        folder,
        per_device_train_batch_size=BATCH,
        use_cpu=DEVICE == "cpu",
        bf16=DEVICE == "cuda",
        report_to="none",
        max_length=None,
        gradient_checkpointing=False,
    )
    data = datasets.Dataset.from_dict({"input_ids": ids})
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    if fused:
        use_fused_head(trainer)
    batch = next(iter(trainer.get_train_dataloader()))
    prepared, optimizer = trainer.accelerator.prepare(trainer.model, trainer.create_optimizer())
    trainer.current_gradient_accumulation_steps = 1

    def step() -> float:
        loss = trainer.training_step(prepared, dict(batch))
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)  # waits for the device

    return step


def main() -> None:
    parser = parser_for(__doc__)
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--frozen", action="store_true", help="leave the head untrained")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        steps = {name: make_step(args, folder, name != "TRL") for name in ("shardloss", "TRL")}
    _warm_up, *turns = (
        {name: timeit.timeit(step, number=1) for name, step in steps.items()}
        for _ in range(1 + args.rounds)
    )
    print(f"{machine.device_name(DEVICE)}, {torch.get_num_threads()} threads")
    print(f"torch {torch.__version__}, TRL {trl.__version__}, {vars(args)}")
    for name, step in steps.items():
        seconds = statistics.median(turn[name] for turn in turns)
        with peak_bytes(DEVICE) as peak:
            loss = step()
        with FlopCounterMode(display=False, custom_mapping=IN_PLACE_MATMULS) as counter:
            step()
        figures = f"{1e3 * seconds:8.0f} ms{peak.bytes >> 20:8} MiB"
        print(f"{name:10}{figures}{counter.get_total_flops() / 1e9:8.0f} GFLOP, loss {loss:.4f}")


if __name__ == "__main__":
    main()
