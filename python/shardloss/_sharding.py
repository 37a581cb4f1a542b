"""Who holds which classes."""

from typing import NamedTuple, TypeAlias

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardloss._options import Options, integer, positive_integer
from shardloss._plan import MAX_VOCAB_SIZE, MAX_WORLD_SIZE, Plan, Tokens, make_plan, parts_for

Group: TypeAlias = ProcessGroup | DeviceMesh | None


class Sharding(NamedTuple):
    group: ProcessGroup | None = None
    vocab_size: int | None = None
    vocab_start: int | None = None
    batch_groups: tuple[ProcessGroup, ...] = ()  # hold other tokens of the same mean


def process_group(group: Group) -> ProcessGroup | None:
    if group is None or isinstance(group, ProcessGroup):
        return group
    if not isinstance(group, DeviceMesh):
        raise TypeError(
            "group must be a ProcessGroup that holds this rank, a 1-D DeviceMesh or None, got "
            f"{type(group).__name__}"
        )
    if group.ndim != 1:
        raise ValueError(
            f"group must be a 1-D DeviceMesh, got {group.ndim} dimensions. Pass the one that "
            "shards the vocabulary, such as mesh['tp']"
        )
    return group.get_group()


def make_sharding(group: Group, vocab_size: int | None, vocab_start: int | None) -> Sharding:
    if vocab_size is not None:
        vocab_size = positive_integer("vocab_size", vocab_size)
        if vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(f"vocab_size must be at most {MAX_VOCAB_SIZE}, got {vocab_size}")
    if vocab_start is not None:
        vocab_start = integer("vocab_start", vocab_start)
        if vocab_size is None:
            raise ValueError("vocab_start needs vocab_size, the size of the whole vocabulary")
    return Sharding(process_group(group), vocab_size, vocab_start)


def plan_for(options: Options, sharding: Sharding, tokens: Tokens, width: int) -> Plan:
    group, vocab_size, vocab_start, _ = sharding
    rank, world = (0, 1) if group is None else (group.rank(), group.size())
    if world > MAX_WORLD_SIZE:
        raise ValueError(f"group may hold at most {MAX_WORLD_SIZE} ranks, got {world}")
    parts = parts_for(tokens.target.shape[0])
    weight_size = None if tokens.weight is None else tokens.weight.shape[0]
    return make_plan(options, width, parts, rank, world, vocab_size, vocab_start, weight_size)
