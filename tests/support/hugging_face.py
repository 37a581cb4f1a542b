"""Has accelerate and transformers take the pool's gloo ranks for their own."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch

from models import CLASSES, tiny


@contextmanager
def shared_folder(ranks):
    with tempfile.TemporaryDirectory() as own:
        yield ranks.gather(own)[0]
        ranks.gather(None)


@contextmanager
def accelerated(ranks=None):
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, GradientState, PartialState

    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        """accelerate chooses FSDP on accelerators alone. All that follows the choice is its own."""
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    launcher = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    if ranks:
        launcher |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(ranks.rank))
        launcher |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks.world))
    try:
        with (
            mock.patch.dict(os.environ, launcher),
            mock.patch.object(AcceleratorState, "__init__", start_with_fsdp),
            # It would refuse tensor parallelism on CPUs.
            mock.patch("accelerate.ParallelismConfig._validate_accelerator"),
            mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def loaded_in_parallel(ranks, kind, **sizes):
    """Two models that `from_pretrained` has sharded. Its plans need an even vocabulary."""
    import transformers
    from transformers.distributed import DistributedConfig

    with shared_folder(ranks) as folder, accelerated(ranks):
        tiny(kind, vocab_size=CLASSES + 1).save_pretrained(folder)
        ranks.gather(None)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return [load(folder, distributed_config=DistributedConfig(**sizes)).train() for _ in "ab"]
