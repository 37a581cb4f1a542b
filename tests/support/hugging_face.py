"""Runs accelerate and transformers on the pool's ranks."""

import os
from contextlib import contextmanager

from launching import shared_folder, variables_of
from models import CLASSES, tiny


@contextmanager
def environment(variables):
    """`mock.patch.dict` would empty the environment for a moment, while other threads read it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def launched(ranks=None):
    """Sets the variables that torchrun would, and afterwards clears accelerate's global state."""
    from accelerate.state import AcceleratorState, GradientState

    launcher = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    try:
        with environment(launcher | (variables_of(ranks) if ranks else {})):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def on_one_device(arguments):
    """As under CUDA_VISIBLE_DEVICES=0. Without a launcher, `Trainer` would take every GPU."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def loaded_in_parallel(ranks, kind, **sizes):
    """Two models that `from_pretrained` has sharded. Its plans need an even vocabulary."""
    import transformers
    from transformers.distributed import DistributedConfig

    with shared_folder(ranks) as folder, launched(ranks):
        tiny(kind, vocab_size=CLASSES + 1).save_pretrained(folder)
        ranks.gather(None)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return [load(folder, distributed_config=DistributedConfig(**sizes)).train() for _ in "ab"]
