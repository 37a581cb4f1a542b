// shardloss._cpu_kernels. It uses Python's stable ABI and no torch header, so one build serves
// every release of both.
#include "tensors.h"

#include <algorithm>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace shardloss {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const PairKernels* pair_kernels;
  bool (*available)();
};

// Best first.
const InstructionSet kInstructionSets[] = {
#if defined(SHARDLOSS_X86)
    {"avx512", &kernels_avx512, &pair_kernels_avx512,
     [] {
       return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
     }},
    // Every processor with these two has F16C, for which older compilers have no test.
    {"avx2", &kernels_avx2, &pair_kernels_avx2,
     [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }},
#endif
    {"portable", &kernels_portable, &pair_kernels_portable, [] { return true; }},
};

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RowKernel, void*);
constexpr int64_t kElementsPerTask = 1 << 16;  // less is done sooner than a thread wakes

const Kernels* kernels = &kernels_portable;
const PairKernels* pair_kernels = &pair_kernels_portable;
ParallelFor parallel_for = nullptr;

PyObject* run_rows(RowKernel kernel, Call& call) {
  if (!Arguments::ok()) return nullptr;
  const int64_t rows = call.targets.rows;
  const int64_t grain = 1 + kElementsPerTask / std::max<int64_t>(call.plan.width, 1);
  int32_t status = 0;
  Py_BEGIN_ALLOW_THREADS;
  if (parallel_for && rows > grain)
    status = parallel_for(0, rows, grain, kernel, &call);
  else
    kernel(0, rows, &call);
  Py_END_ALLOW_THREADS;
  if (status != 0) return PyErr_Format(PyExc_RuntimeError, "torch_parallel_for failed");
  Py_RETURN_NONE;
}

// The last two arguments are the buffer, and the ledger whose notes move into it, or None.
PyObject* run_statistics(RowKernel kernel, Call& call, Arguments& given) {
  const Plan& plan = call.plan;
  call.result = given.buffer(call.targets.rows * plan.blocks);
  const Object ledger = given.next();
  if (given.ok()) write_header(plan, call.result);
  if (!ledger.absent()) {
    float* notes = given.dense<float>(ledger[NAME("notes")], "the notes", plan.entry.size - plan.entry.notes);
    const auto scope = uint32_t(ledger[NAME("scope")].integer());
    if (given.ok()) send_notes(plan, notes, scope, call.result);
  }
  return run_rows(kernel, call);
}

// The first touch of a new buffer in 4 KiB pages costs more than the gradient's arithmetic.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  // From this size on, malloc maps a buffer afresh, so the advice touches no one else's memory.
  constexpr uintptr_t kHugePage = 2 << 20, kMappedBytes = 32 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  if (bytes >= kMappedBytes) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// The last three arguments are the gradient to write, the saved statistics and the `Upstream`.
PyObject* run_gradient(RowKernel kernel, Call& call, Arguments& given, int saved_size) {
  call.out = given.out();
  call.saved = given.dense<float>(given.next(), "the saved statistics", call.targets.rows * saved_size);
  call.upstream = given.upstream();
  if (!given.ok()) return nullptr;
  const int64_t bytes = call.targets.rows * call.plan.width * kElementBytes[call.out.dtype];
  if (bytes == 0) Py_RETURN_NONE;
  if (call.out.data != call.logits.data) prefer_huge_pages(call.out.data, bytes);
  return run_rows(kernel, call);
}

PyObject* statistics(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  Call call{given.plan, given.targets, given.logits()};
  return run_statistics(kernels->statistics, call, given);
}

PyObject* support_statistics(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  const Object pattern = given.next(), values = given.next();
  const int64_t size = given.count(values);
  Call call{given.plan, given.targets};
  call.entries = {given.dense<int64_t>(pattern[NAME("starts")], "the rows' starts", call.targets.rows + 1),
                  given.dense<int32_t>(pattern[NAME("columns")], "the columns", size),
                  given.dense<float>(values, "the values", size), size};
  return run_statistics(kernels->support_statistics, call, given);
}

PyObject* softcap(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  const Object values = given.next();
  const int64_t size = given.count(values);
  float* data = given.dense<float>(values, "the values", size);
  if (!given.ok()) return nullptr;
  kernels->softcap(data, size, given.plan.tanh_scale);
  Py_RETURN_NONE;
}

PyObject* merge_buffer(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  const Plan& plan = given.plan;
  const int64_t rows = given.targets.rows;
  float* buffer = given.buffer();
  const Object outputs = given.next(), results = outputs.item(0);
  const MergeCall call{
      plan,
      given.targets,
      buffer,
      given.dense<float>(results.item(0), "the value", plan.reduces ? 1 : rows),
      plan.token_stats ? given.dense<float>(results.item(1), "the log-sum-exp", rows) : nullptr,
      plan.entropy ? given.dense<float>(results.item(2), "the entropy", rows) : nullptr,
      plan.argmax ? given.dense<int64_t>(results.item(3), "the argmax", rows) : nullptr,
      given.dense<float>(outputs.item(1), "the saved statistics", rows * plan.saved.size),
      plan.reduces ? given.dense<float>(outputs.item(2), "the totals", plan.totals.faults + 1) : nullptr};
  if (!given.ok()) return nullptr;
  Py_BEGIN_ALLOW_THREADS;
  merge(call);
  Py_END_ALLOW_THREADS;
  Py_RETURN_NONE;
}

PyObject* gradient(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  Call call{given.plan, given.targets, given.logits()};
  return run_gradient(kernels->gradient, call, given, call.plan.saved.size);
}

PyObject* note(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  Call call{given.plan, given.targets};
  const Object saved = given.next();
  const int64_t saved_size = std::max<int64_t>(saved[NAME("shape")].item(1).integer(), 1);
  call.saved = given.dense<float>(saved, "the saved statistics", call.targets.rows * saved_size);
  call.upstream = given.upstream();
  float* notes = given.dense<float>(given.next(), "the notes", call.plan.notes.size);
  const auto turn = uint32_t(given.next().integer());
  if (!given.ok()) return nullptr;
  note_upstream(call, saved_size, notes, turn);
  Py_RETURN_NONE;
}

PyObject* pair_statistics(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  Call call{given.plan, given.targets, given.logits(), given.teacher()};
  return run_statistics(pair_kernels->statistics, call, given);
}

PyObject* pair_sums(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  Call call{given.plan, given.targets, given.logits(), given.teacher()};
  call.saved = given.dense<float>(given.next(), "the saved statistics", call.targets.rows * call.plan.pair_saved.size);
  const int64_t size = (call.plan.divergence == kJsd ? 2 : 4) * call.targets.rows;
  if (call.plan.divergence == kAcceptance)
    call.wide_sums = given.dense<double>(given.next(), "the sums", size);
  else
    call.result = given.dense<float>(given.next(), "the sums", size);
  return run_rows(pair_kernels->sums, call);
}

PyObject* pair_gradient(PyObject*, PyObject* arguments) {
  Arguments given(arguments);
  Call call{given.plan, given.targets, given.logits(), given.teacher()};
  return run_gradient(pair_kernels->gradient, call, given, call.plan.pair_saved.size);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const InstructionSet& set : kInstructionSets) {
    if (!names || !set.available()) continue;
    PyObject* name = PyUnicode_FromString(set.name);
    if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyObject* select(PyObject*, PyObject* name) {
  if (!PyUnicode_Check(name)) return PyErr_Format(PyExc_TypeError, "expected a name, got %R", name);
  for (const InstructionSet& set : kInstructionSets) {
    if (set.available() && PyUnicode_CompareWithASCIIString(name, set.name) == 0) {
      kernels = set.kernels;
      pair_kernels = set.pair_kernels;
      Py_RETURN_NONE;
    }
  }
  return PyErr_Format(PyExc_ValueError, "this processor has no instruction set %R", name);
}

PyObject* set_parallel_for(PyObject*, PyObject* address) {
  void* function = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred()) return nullptr;
  parallel_for = reinterpret_cast<ParallelFor>(function);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"pack", pack, METH_VARARGS, nullptr},
    {"statistics", statistics, METH_VARARGS, nullptr},
    {"support_statistics", support_statistics, METH_VARARGS, nullptr},
    {"softcap", softcap, METH_VARARGS, nullptr},
    {"merge", merge_buffer, METH_VARARGS, nullptr},
    {"gradient", gradient, METH_VARARGS, nullptr},
    {"note_upstream", note, METH_VARARGS, nullptr},
    {"pair_statistics", pair_statistics, METH_VARARGS, nullptr},
    {"pair_sums", pair_sums, METH_VARARGS, nullptr},
    {"pair_gradient", pair_gradient, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"select", select, METH_O, nullptr},
    {"set_parallel_for", set_parallel_for, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu_kernels", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace shardloss

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModule_Create(&shardloss::definition); }
