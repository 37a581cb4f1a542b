"""Before the all-reduce, each id's logit goes to its record. After it, it is a log-probability."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer import fields
from shardloss._buffer.tensors import Outputs, Reporting, Targets, new_id_results
from shardloss._checks import faults

from .. import checks, tiles
from ..arguments import Batch, FaultReport, KernelParams, Prepared, Rows, batch_of, rows_of
from ..formulas import (
    NO_CLASS,
    block_of_rows,
    load_token,
    log_softmax,
    record_of,
    softcapped,
    zeros,
)
from ..launch import Launcher
from ..reports import report_token
from .ids import (
    Ids,
    copy_saved,
    hashed,
    ids_of,
    ids_variant,
    is_bad,
    is_here,
    load_ids,
    saved_of,
)

FINGERPRINT_SIZE = tl.constexpr(fields.FINGERPRINT_SIZE)
BAD_ID = tl.constexpr(faults.BAD_ID.text)
IDS_DIFFER = tl.constexpr(faults.IDS_DIFFER.text)


class IdTensors(NamedTuple):
    target_logprob: Any
    row_saved: Any
    logprob: Any
    saved: Any


@triton.jit
def gather_ids_kernel(
    logits: Rows,
    ids: Ids,
    entries: tl.tensor,  # where each id's logit lies, if that is not its column
    buffer: tl.tensor,
    rows: tl.tensor,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    source = tiles.row_at(logits, row)
    tail = record_of(buffer, row, config) + config.tail
    hashes = zeros(V.rows, V.columns, tl.uint32)
    for block in range(0, ids.per_row, V.columns):
        step = load_ids(ids, row, block + tl.arange(0, V.columns)[None, :], row < rows, config)
        here = is_here(step, config)
        column = tl.where(here, step.id, config.start) - config.start
        if V.sparse:
            column = tl.load(entries + row.to(tl.int64) * ids.per_row + step.place, here, 0)
        x = tl.load(source.pointer + column * source.stride, here, 0.0).to(tl.float32)
        v = tl.where(here, softcapped(x, config.tanh_scale, V.softcap, V), 0.0)
        tl.store(tail + FINGERPRINT_SIZE + step.place, v, step.exists)
        hashes += hashed(step, config)
    digest = (tl.sum(hashes, 1, keep_dims=True) & NO_CLASS).to(tl.int32)
    checks.store_fingerprint(tail, digest, row < rows)


@triton.jit(debug=True)
def merge_ids_kernel(
    buffer: tl.tensor,
    ids: Ids,
    at: IdTensors,
    batch: Batch,
    config: KernelParams,
    report: FaultReport,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    token = load_token(batch, row, config)
    tail = record_of(buffer, row, config) + config.tail
    row_saved = at.row_saved + row.to(tl.int64) * V.fields.saved.size
    saved = saved_of(at.saved, row, ids, V)
    first = row.to(tl.int64) * ids.per_row
    copy_saved(saved, row_saved, token.exists)
    of_target = tl.load(at.target_logprob + row, token.exists)
    first_bad = zeros(V.rows, V.columns, tl.int32) + ids.per_row
    for block in range(0, ids.per_row, V.columns):
        step = load_ids(ids, row, block + tl.arange(0, V.columns)[None, :], token.exists, config)
        v = tl.load(tail + FINGERPRINT_SIZE + step.place, step.exists, 0.0)
        logprob = tl.where(step.id == token.target, of_target, log_softmax(v, row_saved, token, V))
        tl.store(at.logprob + first + step.place, tl.where(step.counted, logprob, 0.0), step.exists)
        tl.store(saved + V.fields.saved.size + step.place, v, step.exists)
        first_bad = tl.where(is_bad(step, config), tl.minimum(first_bad, step.place), first_bad)

    place = tl.min(first_bad, 1, keep_dims=True)
    bad = place < ids.per_row
    differ = checks.fingerprints_differ(tail, token.exists, config.world)
    if tl.max((bad | differ).to(tl.int32)) != 0:
        bad_id = tl.load(ids.pointer + first + place, bad, 0)
        report_token(bad, row, bad_id, BAD_ID, buffer, report, V)
        report_token(differ, row, token.target, IDS_DIFFER, buffer, report, V)


def _gather_launcher(call: Prepared, sparse: bool) -> Launcher:
    variant = ids_variant(call)._replace(sparse=sparse, **call.own_tanh())
    return call.launcher(gather_ids_kernel, variant, sanitize_overflow=False)


def _merge_launcher(call: Prepared) -> Launcher:
    variant = ids_variant(call)._replace(prints=call.prints)
    return call.launcher(merge_ids_kernel, variant, sanitize_overflow=False)


def gather_ids(
    call: Prepared,
    logits: Tensor,
    ids: Tensor,
    targets: Targets,
    buffer: Tensor,
    entries: Tensor | None = None,
) -> None:
    launch = call.once(_gather_launcher, entries is not None)
    rows = targets.target.numel()
    sources = rows_of(logits), ids_of(ids), ids if entries is None else entries
    launch.run(launch.grid(rows), *sources, buffer, rows, call.params)


def merge_ids(
    call: Prepared,
    buffer: Tensor,
    ids: Tensor,
    targets: Targets,
    outputs: Outputs,
    reporting: Reporting,
) -> tuple[Tensor, Tensor]:
    launch = call.once(_merge_launcher)
    batch = batch_of(targets, buffer)
    results = new_id_results(buffer, ids)
    tensors = IdTensors(outputs.results.value, outputs.saved, *results)
    report = call.report(reporting)
    launch.run(launch.grid(batch.rows), buffer, ids_of(ids), tensors, batch, call.params, report)
    return results
