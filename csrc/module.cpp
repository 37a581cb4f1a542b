// shardloss._cpu_kernels: takes addresses and sizes, which shardloss/_backends/cpu/ has checked.
// It uses Python's stable ABI and no torch header, so one build serves every release of both.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace shardloss {

PyObject* describe(PyObject*, PyObject* arguments);

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const PairKernels* pair_kernels;
  const SupportKernels* support_kernels;
  bool (*available)();
};

// Best first.
const InstructionSet kInstructionSets[] = {
#if defined(SHARDLOSS_X86)
    {"avx512", &kernels_avx512, &pair_kernels_avx512, &support_kernels_avx512,
     [] {
       return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
     }},
    // Every processor with these two has F16C, for which older compilers have no test.
    {"avx2", &kernels_avx2, &pair_kernels_avx2, &support_kernels_avx2,
     [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }},
#endif
    {"portable", &kernels_portable, &pair_kernels_portable, &support_kernels_portable, [] { return true; }},
};

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RowKernel, void*);
constexpr int64_t kElementsPerTask = 1 << 16;  // less is done sooner than a thread wakes

const Kernels* kernels = &kernels_portable;
const PairKernels* pair_kernels = &pair_kernels_portable;
const SupportKernels* support_kernels = &support_kernels_portable;
ParallelFor parallel_for = nullptr;

// Fills fields from a flat tuple of Python numbers; 0 is the null pointer.
class Reader {
 public:
  explicit Reader(PyObject* tuple) : tuple_(tuple) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }

  bool complete() {
    if (!PyErr_Occurred() && next_ != PyTuple_Size(tuple_))
      PyErr_SetString(PyExc_TypeError, "too many arguments");
    return !PyErr_Occurred();
  }

 private:
  PyObject* take() { return PyErr_Occurred() ? nullptr : PyTuple_GetItem(tuple_, next_++); }

  void read(Plan& plan) {
    PyObject* item = take();
    if (item && PyBytes_Size(item) == sizeof plan)
      std::memcpy(&plan, PyBytes_AsString(item), sizeof plan);
    else if (!PyErr_Occurred())
      PyErr_SetString(PyExc_TypeError, "expected what describe() returned");
  }
  void read(Targets& t) { (*this)(t.rows, t.target, t.weight, t.temperature); }
  void read(Rows& r) { (*this)(r.data, r.inner, r.outer_stride, r.row_stride, r.stride); }
  void read(Strided& s) { (*this)(s.data, s.stride); }
  void read(Support& s) { (*this)(s.ids, s.size, s.offsets); }
  void read(SparseRows& s) { (*this)(s.starts, s.columns, s.values); }
  void read(Matrix& m) { (*this)(m.rows, m.dtype); }

  template <class Field>
  void read(Field& field) {
    PyObject* item = take();
    if (!item) return;
    if constexpr (std::is_pointer_v<Field>)
      field = static_cast<Field>(PyLong_AsVoidPtr(item));
    else
      field = static_cast<Field>(PyLong_AsLongLong(item));
  }

  PyObject* tuple_;
  Py_ssize_t next_ = 0;
};

template <class Call>
PyObject* run_rows(RowKernel kernel, Call& call) {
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

PyObject* statistics(PyObject*, PyObject* arguments) {
  StatisticsCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.logits, call.buffer);
  if (!read.complete()) return nullptr;
  write_header(call.plan, call.buffer);
  return run_rows(kernels->statistics, call);
}

PyObject* merge_buffer(PyObject*, PyObject* arguments) {
  MergeCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.buffer, call.value, call.logsumexp, call.entropy, call.argmax,
       call.saved, call.totals);
  if (!read.complete()) return nullptr;
  Py_BEGIN_ALLOW_THREADS;
  merge(call);
  Py_END_ALLOW_THREADS;
  Py_RETURN_NONE;
}

PyObject* gradient(PyObject*, PyObject* arguments) {
  GradientCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.logits, call.out, call.out_dtype, call.saved, call.of_value,
       call.of_logsumexp, call.of_entropy, call.totals);
  return read.complete() ? run_rows(kernels->gradient, call) : nullptr;
}

PyObject* ledger_note(PyObject*, PyObject* arguments) {
  GradientCall call{};
  int64_t saved_size = 0;
  float* notes = nullptr;
  uint32_t turn = 0;
  Reader read(arguments);
  read(call.plan, call.targets, call.saved, saved_size, call.of_value, call.of_logsumexp, call.of_entropy,
       call.totals, notes, turn);
  if (!read.complete()) return nullptr;
  note_upstream(call, saved_size, notes, turn);
  Py_RETURN_NONE;
}

PyObject* ledger_send(PyObject*, PyObject* arguments) {
  Plan plan{};
  float *notes = nullptr, *buffer = nullptr;
  uint32_t scope = 0;
  Reader read(arguments);
  read(plan, notes, scope, buffer);
  if (!read.complete()) return nullptr;
  send_notes(plan, notes, scope, buffer);
  Py_RETURN_NONE;
}

PyObject* ids_gather(PyObject*, PyObject* arguments) {
  IdsCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.ids, call.logits, call.buffer);
  return read.complete() ? run_rows(gather_ids, call) : nullptr;
}

PyObject* ids_merge(PyObject*, PyObject* arguments) {
  IdsCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.ids, call.buffer, call.value, call.row_saved, call.logprob,
       call.saved);
  if (!read.complete()) return nullptr;
  Py_BEGIN_ALLOW_THREADS;
  merge_ids(0, call.targets.rows, &call);  // on one thread, for all rows share the count of faults
  Py_END_ALLOW_THREADS;
  Py_RETURN_NONE;
}

PyObject* ids_split(PyObject*, PyObject* arguments) {
  IdsCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.ids, call.saved, call.grad, call.grad_id_stride,
       call.of_logsumexp, call.row_saved, call.on_target, call.on_all);
  return read.complete() ? run_rows(split_upstream, call) : nullptr;
}

PyObject* ids_scatter(PyObject*, PyObject* arguments) {
  IdsCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.ids, call.saved, call.grad, call.grad_id_stride, call.of_value,
       call.of_logsumexp, call.of_entropy, call.logits, call.out_dtype);
  return read.complete() ? run_rows(scatter_ids, call) : nullptr;
}

PyObject* top_select(PyObject*, PyObject* arguments) {
  TopCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.logits, call.maxima, call.candidates);
  return read.complete() ? run_rows(select_top, call) : nullptr;
}

PyObject* top_merge(PyObject*, PyObject* arguments) {
  TopCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.candidates, call.saved, call.logprobs, call.ids);
  return read.complete() ? run_rows(merge_top, call) : nullptr;
}

PyObject* pair_statistics(PyObject*, PyObject* arguments) {
  PairCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.logits, call.teacher, call.teacher_dtype, call.result);
  if (!read.complete()) return nullptr;
  write_header(call.plan, call.result);
  return run_rows(pair_kernels->statistics, call);
}

PyObject* pair_sums(PyObject*, PyObject* arguments) {
  PairCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.logits, call.teacher, call.teacher_dtype, call.saved, call.result);
  return read.complete() ? run_rows(pair_kernels->sums, call) : nullptr;
}

PyObject* pair_gradient(PyObject*, PyObject* arguments) {
  PairCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.logits, call.teacher, call.teacher_dtype, call.saved, call.out,
       call.out_dtype, call.of_loss, call.totals);
  return read.complete() ? run_rows(pair_kernels->gradient, call) : nullptr;
}

PyObject* pattern_of(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.support, call.leading, call.sparse.starts, call.entry_rows, call.sparse.columns);
  if (!read.complete()) return nullptr;
  Py_BEGIN_ALLOW_THREADS;
  support_kernels->pattern(0, call.targets.rows, &call);  // each row starts where the last one ended
  Py_END_ALLOW_THREADS;
  Py_RETURN_NONE;
}

PyObject* gather_values(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets.rows, call.sparse, call.logits);
  return read.complete() ? run_rows(support_kernels->gather, call) : nullptr;
}

PyObject* project_values(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets.rows, call.sparse, call.hidden, call.input, call.dense, call.bias);
  return read.complete() ? run_rows(support_kernels->project, call) : nullptr;
}

PyObject* support_statistics(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.sparse, call.support, call.buffer);
  if (!read.complete()) return nullptr;
  write_header(call.plan, call.buffer);
  return run_rows(support_kernels->statistics, call);
}

PyObject* support_gradient(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets, call.sparse, call.saved, call.of_value, call.of_logsumexp, call.of_entropy);
  return read.complete() ? run_rows(support_kernels->gradient, call) : nullptr;
}

PyObject* scatter_values(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets.rows, call.sparse, call.out);
  return read.complete() ? run_rows(support_kernels->scatter, call) : nullptr;
}

PyObject* multiply_sparse(PyObject*, PyObject* arguments) {
  SupportCall call{};
  Reader read(arguments);
  read(call.plan, call.targets.rows, call.sparse, call.hidden, call.dense, call.operand, call.product,
       call.accumulate);
  return read.complete() ? run_rows(support_kernels->multiply, call) : nullptr;
}

// The first touch of a new buffer in 4 KiB pages costs more than the gradient's arithmetic.
PyObject* prefer_huge_pages(PyObject*, PyObject* arguments) {
  uintptr_t address = 0, bytes = 0;
  Reader read(arguments);
  read(address, bytes);
  if (!read.complete()) return nullptr;
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // a hint
#endif
  Py_RETURN_NONE;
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
      support_kernels = set.support_kernels;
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
    {"describe", describe, METH_VARARGS, nullptr},
    {"statistics", statistics, METH_VARARGS, nullptr},
    {"merge", merge_buffer, METH_VARARGS, nullptr},
    {"gradient", gradient, METH_VARARGS, nullptr},
    {"note_upstream", ledger_note, METH_VARARGS, nullptr},
    {"send_notes", ledger_send, METH_VARARGS, nullptr},
    {"gather_ids", ids_gather, METH_VARARGS, nullptr},
    {"merge_ids", ids_merge, METH_VARARGS, nullptr},
    {"split_upstream", ids_split, METH_VARARGS, nullptr},
    {"scatter_ids", ids_scatter, METH_VARARGS, nullptr},
    {"select_top", top_select, METH_VARARGS, nullptr},
    {"merge_top", top_merge, METH_VARARGS, nullptr},
    {"pair_statistics", pair_statistics, METH_VARARGS, nullptr},
    {"pair_sums", pair_sums, METH_VARARGS, nullptr},
    {"pair_gradient", pair_gradient, METH_VARARGS, nullptr},
    {"pattern_of", pattern_of, METH_VARARGS, nullptr},
    {"gather_values", gather_values, METH_VARARGS, nullptr},
    {"project_values", project_values, METH_VARARGS, nullptr},
    {"support_statistics", support_statistics, METH_VARARGS, nullptr},
    {"support_gradient", support_gradient, METH_VARARGS, nullptr},
    {"scatter_values", scatter_values, METH_VARARGS, nullptr},
    {"multiply_sparse", multiply_sparse, METH_VARARGS, nullptr},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, nullptr},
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
