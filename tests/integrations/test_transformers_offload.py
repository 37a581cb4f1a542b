"""A `data_parallel` head under `Trainer`, while FSDP2 keeps the other weights on the host."""

import pytest
import torch

from launching import shared_folder
from models import switch, tiny
from ranks import Pool, on_ranks
from trainer_runs import check_same_run, trained
from watching import quiet

pytest.importorskip("accelerate")
pytestmark = [pytest.mark.gpu, pytest.mark.trainers]


@pytest.fixture
def pool():
    """With the back ends that accelerate picks for offloading."""
    pool = Pool("cpu:gloo,cuda:nccl")
    yield pool
    pool.stop()


@on_ranks(4)
def test_trainer_with_cpu_offload(ranks):
    def fresh():
        torch.manual_seed(0)
        return tiny("gemma2", "cpu")

    def ours():
        return switch(fresh(), data_parallel="mean", eval_logits=False)

    config = {"version": 2, "cpu_offload": True, "cpu_ram_efficient_loading": True}
    settings = {"ranks": ranks, "fsdp": True, "fsdp_config": config}
    settings |= {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
    with shared_folder(ranks) as folder:
        stock = trained(fresh(), folder, quiet(), save_strategy="no", **settings)
        check_same_run(trained(ours(), folder, quiet(), **settings), stock)
        resumed = trained(ours(), folder, quiet(), f"{folder}/checkpoint-2", **settings)
        check_same_run(resumed, stock)
