"""The names under which pickles of formats 1 to 4 look for the adapters' classes."""

import sys
from typing import Any

from torch import nn

from shardloss.integrations import torchtitan, transformers, trl
from shardloss.integrations._status import report
from shardloss.integrations.transformers import _loss, _modules, _peft, _sharding, _switch


class _LossOfFormat1(_loss.CausalLMLoss):
    """It names the model's head, and the model has lost its fused `forward`."""

    head: nn.Module | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.head is not None and self.head.training:
            self.head = None
            report("this pickle did not keep the fused head. Call use_fused_head(model) again")
        return super().__call__(*args, **kwargs)


class DataParallel:
    """It held a model's `data_parallel`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(state["model"])[_sharding.MODE] = state["mode"]

    def __bool__(self) -> bool:
        """Format 3 also holds it as `_is_distributed_loading_by_transformers`."""
        return False


class _Rerouted:
    """The `forward` of a TRL trainer's model. What it wraps has come back as the class's."""

    __wrapped__: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    @property
    def __func__(self) -> Any:  # for accelerate, as in `FusedForward`
        return self.__wrapped__.__func__


vars(trl)["_Rerouted"] = _Rerouted
vars(transformers)["_CausalLMLoss"] = _LossOfFormat1
vars(_modules)["FusedHead"] = _modules.ShardedHead
vars(_sharding)["_NoTrainer"] = bool  # a flag for `Trainer`, which loads as False

_MOVED = {
    "_sharded_modules": _modules,
    "_torchtitan": torchtitan,
    "_torchtitan_head": torchtitan,
    "_transformers": transformers,
    "_transformers.data_parallel": sys.modules[__name__],
    "_transformers.loss": _loss,
    "_transformers.low_rank": _peft,
    "_transformers.modules": _modules,
    "_transformers.sharding": _sharding,
    "_transformers.switch": _switch,
}
for name, module in _MOVED.items():
    sys.modules[f"shardloss.integrations.{name}"] = module
