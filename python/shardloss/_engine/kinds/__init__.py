"""What a call does with rows of logits, around its one all-reduce. The passes serve every kind."""

from shardloss._contract.options import Options
from shardloss._engine.kinds.distillation import Distillation
from shardloss._engine.kinds.one_target import OneTarget
from shardloss._engine.kinds.several_ids import SeveralIds
from shardloss._engine.kinds.top import Top

_ONE_TARGET, _SEVERAL_IDS, _TOP, _DISTILLATION = OneTarget(), SeveralIds(), Top(), Distillation()


def kind_of(options: Options) -> OneTarget:
    if options.beta is not None:
        return _DISTILLATION
    return _SEVERAL_IDS if options.ids else _TOP if options.k else _ONE_TARGET
