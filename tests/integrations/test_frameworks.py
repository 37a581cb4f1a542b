"""axolotl, ms-swift and LLaMA-Factory with the manual's recipes, each beside its stock run.

Each needs an environment of its own, which `make test-frameworks` makes.
"""

from importlib.util import find_spec

import pytest
import torch

from frameworks import OFFLINE, STEPS, axolotl, llamafactory, run, swift
from hugging_face import environment
from manual import block

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.trainers]

ON = "shardloss: the fused head of LlamaForCausalLM is on"


def case(trainer, *values, name=""):
    absent = pytest.mark.skipif(not find_spec(trainer.__name__), reason=f"needs {trainer.__name__}")
    return pytest.param(trainer, *values, marks=absent, id=f"{trainer.__name__} {name}".strip())


EACH = [case(axolotl), case(swift), case(llamafactory)]


def check_same_run(trainer, folder, options=None, **settings):
    """Return shardloss's log."""
    ours = run(trainer, folder / "ours", options or {}, **settings)
    stock = run(trainer, folder / "stock", None, **settings)
    assert not stock.log
    assert len(stock.figures) > 2 * STEPS and stock.figures["grad_norm 1"] > 0.01
    torch.testing.assert_close(ours.figures, stock.figures, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours.weights, stock.weights, rtol=1e-5, atol=1e-5)
    return ours.log


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize("trainer", EACH)
def test_fine_tuning(tmp_path, trainer, lora, ranks):
    assert check_same_run(trainer, tmp_path, lora=lora, ranks=ranks) == [ON] * ranks


@pytest.mark.parametrize("trainer", EACH)
def test_evaluation_without_logits(tmp_path, trainer):
    assert check_same_run(trainer, tmp_path, {"eval_logits": False}) == [ON]


@pytest.mark.parametrize("trainer", EACH)
def test_lora_in_bfloat16_with_checkpointing(tmp_path, trainer):
    """Ours may be no further from the float32 run than twice the stock run is."""
    narrow = {"bf16": True, "gradient_checkpointing": True}
    narrow |= {"torch_dtype": "bfloat16"} if trainer is swift else {}
    runs = [
        run(trainer, tmp_path / "ours", {}, lora=True, **narrow),
        run(trainer, tmp_path / "stock", None, lora=True, **narrow),
        run(trainer, tmp_path / "exact", None, lora=True),
    ]
    ours, stock, exact = (torch.cat([w.flatten() for w in each.weights.values()]) for each in runs)
    assert runs[0].log == [ON]
    assert 0 < (ours - exact).norm() < 2 * (stock - exact).norm()


FSDP2 = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}
FSDP2 |= {"transformer_layer_cls_to_wrap": "LlamaDecoderLayer", "cpu_ram_efficient_loading": True}
AXOLOTL_FSDP2 = {"ranks": 2, "fsdp_version": 2, "fsdp_config": FSDP2}
TRAINERS_FSDP2 = {"ranks": 2, "fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}
SWIFT_FSDP2 = {"ranks": 2, "fsdp": "fsdp2"}
SHARDED_HEAD = {"options": {"data_parallel": "mean"}}
# The stock smoother of transformers 5.6 does not divide by the accumulation steps.
SMOOTHING = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1}
PAIRS = {"field_prompt": "instruction", "field_chosen": "chosen", "field_rejected": "rejected"}


@pytest.mark.parametrize(
    "trainer, settings",
    [
        case(axolotl, {"data": {"type": "completion", "field": "output"}}, name="pretraining"),
        case(axolotl, {"sample_packing": True, "eval_sample_packing": False}, name="packing"),
        case(axolotl, AXOLOTL_FSDP2, name="FSDP2"),
        case(axolotl, AXOLOTL_FSDP2 | SHARDED_HEAD, name="FSDP2, sharded head"),
        case(axolotl, AXOLOTL_FSDP2 | SHARDED_HEAD | {"lora": True}, name="LoRA, sharded head"),
        case(swift, {"command": "pt"}, name="pretraining"),
        case(swift, {"per_device_train_batch_size": 1}, name="a mask for logits_to_keep"),
        case(swift, SWIFT_FSDP2, name="FSDP2"),
        case(swift, SWIFT_FSDP2 | SHARDED_HEAD, name="FSDP2, sharded head"),
        case(llamafactory, {"stage": "pt", "cutoff_len": 4}, name="pretraining"),
        case(llamafactory, {"packing": True}, name="packing"),
        case(llamafactory, SMOOTHING, name="smoothing"),
        case(llamafactory, TRAINERS_FSDP2, name="FSDP2"),
        case(llamafactory, TRAINERS_FSDP2 | SHARDED_HEAD, name="FSDP2, sharded head"),
    ],
)
def test_modes_that_stay_fused(tmp_path, trainer, settings):
    assert check_same_run(trainer, tmp_path, **settings) == [ON] * settings.get("ranks", 1)


@pytest.mark.parametrize(
    "trainer, settings",
    [
        case(axolotl, {"use_dft": True}, name="DFT"),
        case(axolotl, {"rl": "dpo", "data": {"type": PAIRS, "split": "train"}}, name="DPO"),
        case(swift, {"enable_dft_loss": True}, name="DFT"),
        case(swift, {"label_smoothing_factor": 0.1}, name="smoothing"),
        case(swift, {"command": "rlhf", "rlhf_type": "dpo"}, name="DPO"),
        case(llamafactory, {"use_dft_loss": True}, name="DFT"),
        case(llamafactory, {"stage": "dpo"}, name="DPO"),
    ],
)
def test_modes_that_need_the_logits_say_so(tmp_path, trainer, settings):
    (line,) = check_same_run(trainer, tmp_path, **settings)
    assert "the fused head of LlamaForCausalLM did not run" in line


@pytest.mark.parametrize("trainer", [case(axolotl)])
def test_ligers_head_is_refused_with_the_way_out(tmp_path, trainer):
    liger = {"plugin": "axolotl.integrations.liger.LigerPlugin"}
    with pytest.raises(RuntimeError, match=r"Liger has replaced.*fused_linear_cross_entropy=False"):
        run(trainer, tmp_path, {}, liger_fused_linear_cross_entropy=True, **liger)


@pytest.mark.parametrize("trainer", [case(axolotl)])
@environment(OFFLINE)
def test_the_plugins_options(tmp_path, trainer):
    import yaml
    from axolotl.utils.config import prepare_plugins, validate_config
    from axolotl.utils.dict import DictDefault

    from shardloss.integrations.axolotl import ShardlossPlugin

    def options(text):
        trainer(tmp_path, None, False, {})
        config = DictDefault(yaml.safe_load((tmp_path / "job.yaml").read_text() + text))
        prepare_plugins(config)
        (callback,) = ShardlossPlugin().add_callbacks_pre_trainer(validate_config(config), None)
        return callback.options

    assert options(block("axolotl")) == {}
    given = options(block("axolotl") + block("axolotl options"))
    assert given["z_loss"] == 1e-4 and given["logits_dtype"] is torch.float32
    assert given["eval_logits"] is False
    with pytest.raises(ValueError, match=r"shardloss\.zloss"):
        options(block("axolotl") + "shardloss: {zloss: 0.1}")
