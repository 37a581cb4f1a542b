"""`distillation_loss` of two switched models, beside the formula on their stock logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import oracle
from breadth import also_on_gpus, cases
from manual import recipe
from models import CLASSES, alike, check_gradients, inputs, lora, switch, tiny, twins
from ranks import on_ranks
from shardloss.integrations.transformers import distillation_loss
from watching import CHUNK, quiet, watched

pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.trainers

OPTIONS = {"beta": 0.3, "temperature": 2.0, "soft_weight": 4.0, "hard_weight": 0.5}


def check(students, teachers, classes=CLASSES, **options):
    (student, stock), (teacher, stock_teacher), batch = students, teachers, inputs()
    with quiet(), watched(student.config.vocab_size) as seen:
        found = distillation_loss(student, teacher, **batch, **options)
        found.loss.mean().backward()
    assert seen.most_rows <= CHUNK
    with torch.no_grad():
        theirs = stock_teacher(batch["input_ids"]).logits
    target = F.pad(batch["labels"], (-1, 1), value=-100)
    options["valid_vocab_size"] = classes
    expected = oracle.distillation_loss(stock(batch["input_ids"]).logits, theirs, target, **options)
    expected.loss.mean().backward()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-6)
    check_gradients(student, stock)
    assert all(each.grad is None for each in teacher.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {},
        OPTIONS,
        {"divergence": "tv"},
        {"divergence": "acceptance"},
        {"beta": 1.0, "reduction": "none"},
    ],
)
@pytest.mark.parametrize("kinds", ["gemma2 cohere", "granite gemma2", "phi phi"])
def test_each_has_its_own_scale_and_cap(kinds, options):
    students, teachers = twins(kinds.split()[0]), twins(kinds.split()[1], hidden_size=32)
    switch(students[0]), switch(teachers[0])
    check(students, teachers, **options)


@pytest.mark.parametrize("sizes", [(CLASSES, CLASSES + 13), (CLASSES + 13, CLASSES)])
@pytest.mark.parametrize("sharded", ["", "student", "teacher", "student teacher"])
@on_ranks(2)
def test_vocabularies_that_are_padded_differently(ranks, sizes, sharded):
    students, teachers = (twins("gemma2", vocab_size=size) for size in sizes)
    switch(students[0], ranks.group if "student" in sharded else None)
    switch(teachers[0], ranks.group if "teacher" in sharded else None)
    check(students, teachers, **OPTIONS)


@pytest.mark.parametrize("dtypes", ["bfloat16 float32", "float32 bfloat16", "bfloat16 float16"])
def test_each_multiplies_in_its_own_dtype(dtypes):
    student, teacher = (tiny("llama").to(getattr(torch, name)) for name in dtypes.split())
    batch = inputs()
    ours, theirs = (
        model.model(batch["input_ids"])[0].double() @ model.lm_head.weight.double().T
        for model in (student, teacher)
    )
    target = F.pad(batch["labels"], (-1, 1), value=-100)
    expected = oracle.distillation_loss(ours, theirs.detach(), target).loss
    found = distillation_loss(switch(student), switch(teacher), **batch).loss
    torch.testing.assert_close(found, expected.float())


@also_on_gpus
def test_lora_on_both_heads():
    def adapted(kind, **sizes):
        return alike(lambda each: lora(each, target_modules=["lm_head"]), *twins(kind, **sizes))

    students, teachers = adapted("llama"), adapted("phi", vocab_size=CLASSES + 5)
    switch(students[0]), switch(teachers[0])
    check(students, teachers)


@pytest.mark.gpu
@cases(
    "sharded, reduction",
    [("", "none"), ("student", "none"), ("student teacher", "mean")],
    [("", "mean"), ("student", "mean"), ("student teacher", "none")],
)
@on_ranks(2)
def test_fsdp2(ranks, sharded, reduction):
    """With "none", the backward pass reads the teacher's weight after FSDP has freed it."""
    mesh, students, teachers = ranks.mesh(), twins("gemma2"), twins("phi", vocab_size=CLASSES + 4)
    for name, pair in [("student", students), ("teacher", teachers)]:
        switch(
            pair[0], *[mesh] * (name in sharded), data_parallel="mean" if name in sharded else None
        )
        for each in pair:
            ours = {x for x in each.parameters() if isinstance(x, DTensor)}
            fully_shard(each, mesh=mesh, reshard_after_forward=True, ignored_params=ours)
    torch.manual_seed(ranks.rank)
    check(students, teachers, reduction=reduction, **OPTIONS)


def test_the_recipe_and_num_items_in_batch():
    student, teacher, batch = tiny("llama"), tiny("gemma2"), inputs()
    mean = recipe("transformers distillation", student=student, teacher=teacher, batch=batch)[
        "loss"
    ]
    count = (batch["labels"][:, 1:] != -100).sum()
    options = {"beta": 0.5, "num_items_in_batch": 2 * count}
    torch.testing.assert_close(2 * distillation_loss(student, teacher, **batch, **options)[0], mean)


def test_what_cannot_be_right():
    student, teacher = switch(tiny("llama")), tiny("llama", vocab_size=2000)
    with pytest.raises(ValueError, match="Call use_fused_head"):
        distillation_loss(student, teacher, **inputs())
    with pytest.raises(ValueError, match="pass a valid_vocab_size"):
        distillation_loss(student, switch(teacher), **inputs())
    teacher.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="needs both heads fused"), pytest.warns(match="hook"):
        distillation_loss(student, teacher, **inputs())
