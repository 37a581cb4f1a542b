"""Times whole steps of TRL's SFTTrainer on a small model, with TRL's head and with ours.

python bench/trl_step.py
python bench/trl_step.py --frozen    # the head gets no gradient, as with LoRA
"""

import sys
import tempfile

from checkout import parser_for

import datasets
import tokenizers
import torch
import transformers
import trl

from shardloss._bench import run
from shardloss._bench.contenders.registry import contender, named
from shardloss._bench.inputs import Case, Inputs, Outcome, TimedStep
from shardloss.integrations.trl import use_fused_head

BATCH = 4


@contender("SFTTrainer, shardloss", loss=None, fused=True)
@contender("SFTTrainer", loss=None)
def _trainer(inputs: Inputs, fused: bool = False) -> TimedStep:
    case = inputs.case
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=case.vocab,
        hidden_size=case.hidden,
        intermediate_size=4 * case.hidden,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.requires_grad_(not case.frozen)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    data = datasets.Dataset.from_dict({"input_ids": inputs.target.tensor_split(BATCH)})
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            per_device_train_batch_size=BATCH,
            use_cpu=inputs.device == "cpu",
            bf16=case.dtype == torch.bfloat16,
            report_to="none",
            max_length=None,
            gradient_checkpointing=False,
        )
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    if fused:
        use_fused_head(trainer)
    batch = next(iter(trainer.get_train_dataloader()))
    prepared, optimizer = trainer.accelerator.prepare(trainer.model, trainer.create_optimizer())
    trainer.current_gradient_accumulation_steps = 1

    def step() -> Outcome:
        loss = trainer.training_step(prepared, dict(batch))
        optimizer.step()
        optimizer.zero_grad()
        return Outcome(loss)

    return step


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--frozen", action="store_true", help="leave the head untrained")
    run.add_options(parser)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    case = Case(1024, 256, 65536, named("SFTTrainer*"), dtype, frozen=args.frozen, threads=2)
    return run.run_suites({"trl" + "-frozen" * args.frozen: [case]}, device, args)


if __name__ == "__main__":
    sys.exit(main())
