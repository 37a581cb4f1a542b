// From a Python plan to the bytes of a `Plan`.
#include "objects.h"
#include "plan.h"

namespace shardloss {
namespace {

void read_options(const Object& options, Plan& p) {
  p.reduces = !options["reduction"].is("none");
  p.mean = options["reduction"].is("mean");
  p.token_stats = options["kind"].is("token_stats");
  options["entropy"].into(p.entropy);
  options["argmax"].into(p.argmax);
  options["invariant"].into(p.invariant);
  options["ignore_index"].into(p.ignore_index);
  options["label_smoothing"].into(p.smoothing);
  options["z_loss"].into(p.z_loss);
}

void read_fields(const Object& fields, Plan& p) {
#define OFFSET(part, name) fields[#part][#name].into(p.part.name)
  fields["faults"].into(p.faults);
  fields["header"].into(p.header);
  fields["farthest"].into(p.farthest);
  fields["cross_scale"].into(p.cross_scale);
  OFFSET(entry, start), OFFSET(entry, width), OFFSET(entry, vocab_size);
  OFFSET(entry, facts), OFFSET(entry, rounded), OFFSET(entry, notes), OFFSET(entry, size);
  OFFSET(notes, passes), OFFSET(notes, calls), OFFSET(notes, squares), OFFSET(notes, projections);
  OFFSET(notes, size);
  OFFSET(record, picked), OFFSET(record, digits);
  OFFSET(record, factor), OFFSET(record, factor_squared), OFFSET(record, slots);
  OFFSET(slot, max_logit), OFFSET(slot, sum_exp), OFFSET(slot, sum_logits), OFFSET(slot, sum_weights);
  OFFSET(slot, moment), OFFSET(slot, best), OFFSET(slot, winner), OFFSET(slot, size);
  OFFSET(saved, max_logit), OFFSET(saved, sum_exp), OFFSET(saved, on_softmax);
  OFFSET(saved, at_target), OFFSET(saved, excess), OFFSET(saved, size);
  OFFSET(totals, loss), OFFSET(totals, weight), OFFSET(totals, faults);
  OFFSET(slot, soft_sum_exp), OFFSET(slot, teacher_max), OFFSET(slot, teacher_sum_exp);
  OFFSET(slot, cross), OFFSET(pair_saved, max_logit), OFFSET(pair_saved, teacher_max);
  OFFSET(pair_saved, share), OFFSET(pair_saved, teacher_share), OFFSET(pair_saved, hard_share);
  OFFSET(pair_saved, shift), OFFSET(pair_saved, mean), OFFSET(pair_saved, at_target);
  OFFSET(pair_saved, above), OFFSET(pair_saved, exponent), OFFSET(pair_saved, size), OFFSET(slot, bins);
#undef OFFSET
}

}  // namespace

int dtype_of(const Object& dtype) {
  static PyObject* known[kOtherDtype];  // kept for good
  const char* names[kOtherDtype] = {"float32", "bfloat16", "float16", "float64", "int32", "int64"};
  for (int i = 0; i < kOtherDtype && dtype.get(); ++i) {
    if (!known[i]) known[i] = Py_XNewRef(Object(PyImport_ImportModule("torch"))[names[i]].get());
    if (known[i] == dtype.get()) return i;
  }
  return kOtherDtype;
}

PyObject* pack(PyObject*, PyObject* arguments) {
  const Object given(Py_NewRef(arguments));
  const Object plan = given.item(0), fields = given.item(1), faults = given.item(2), ledger = given.item(3);
  Plan p{};
  p.dtype = dtype_of(given.item(4));
#define NUMBER(name) plan[#name].into(p.name)
  NUMBER(rank), NUMBER(world), NUMBER(classes), NUMBER(start), NUMBER(width), NUMBER(valid_width);
  NUMBER(parts), NUMBER(records), NUMBER(record_size), NUMBER(scale), NUMBER(tanh_scale);
  NUMBER(divergence), NUMBER(tail), NUMBER(block), NUMBER(blocks);
#undef NUMBER
#define SOFT(name) plan["soft"][#name].into(p.soft.name)
  SOFT(scale), SOFT(teacher_scale), SOFT(teacher_tanh_scale), SOFT(beta), SOFT(soft_weight);
  SOFT(hard_weight), SOFT(one_minus_beta);
#undef SOFT
  read_options(plan["options"], p);
  read_fields(plan["fields"], p);
  fields["NO_CLASS"].into(p.no_class);
  for (int i = 0; i < 3; ++i) faults["DIGEST_FACTORS"].item(i).into(p.digest_factors[i]);
  faults["ROUNDING"].into(p.rounding);
  faults["FACTOR_SPREAD"].into(p.factor_spread);
  faults["SMALLEST_FACTOR"].into(p.smallest_factor);
  ledger["CALLS_MASK"].into(p.calls_mask);
  ledger["CALLS_SHIFT"].into(p.calls_shift);
  ledger["TURN_FACTOR"].into(p.turn_factor);
  faults["UPSTREAM_SPREAD"].into(p.upstream_spread);
  faults["SMALLEST_NORM"].into(p.smallest_norm);
  if (p.entry.notes > kMostEntryFields) return PyErr_Format(PyExc_ValueError, "too long an entry");
  for (int i = 0; i < p.entry.notes; ++i) plan["entry"].item(i).into(p.own_entry[i]);
  if (PyErr_Occurred()) return nullptr;
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&p), sizeof p);
}

}  // namespace shardloss
