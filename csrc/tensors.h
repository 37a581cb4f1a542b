// A kernel's arguments. No tensor's address is taken unless it has the memory that the plan needs.
#pragma once

#include <cstring>

#include "objects.h"
#include "kernels.h"

namespace shardloss {

// They start with a packed plan and the `Targets`, which give the number of rows.
class Arguments {
 public:
  explicit Arguments(PyObject* tuple) : tuple_(Py_NewRef(tuple)) {
    const Object packed = next();
    if (packed.get() && PyBytes_Size(packed.get()) == sizeof plan)
      std::memcpy(&plan, PyBytes_AsString(packed.get()), sizeof plan);
    else if (ok())
      PyErr_SetString(PyExc_TypeError, "expected a plan from pack()");
    const Object given = next();
    targets.rows = count(given.item(0));
    targets.target = dense<int64_t>(given.item(0), "target", targets.rows);
    targets.weight = optional<float>(given.item(1), "weight", plan.classes);
    targets.temperature = optional<float>(given.item(2), "temperature", targets.rows);
  }

  Object next() { return tuple_.item(next_++); }
  static bool ok() { return !PyErr_Occurred(); }
  static int64_t count(const Object& tensor) { return tensor.call(NAME("numel")).integer(); }

  // A contiguous tensor of at least `size` elements.
  template <class Element>
  Element* dense(const Object& tensor, const char* name, int64_t size) const {
    constexpr bool wide = sizeof(Element) == 8;
    const int dtype = std::is_floating_point_v<Element> ? (wide ? kFloat64 : kFloat32) : (wide ? kInt64 : kInt32);
    if (!tensor.call(NAME("is_contiguous")).integer() || count(tensor) < size) refuse(tensor, name);
    return static_cast<Element*>(address(tensor, name, dtype, size));
  }

  template <class Element>
  Element* optional(const Object& tensor, const char* name, int64_t size) const {
    return tensor.absent() ? nullptr : dense<Element>(tensor, name, size);
  }

  float* buffer(int64_t more = 0) {
    return dense<float>(next(), "the buffer", plan.records + targets.rows * plan.record_size + more);
  }

  Rows logits() { return rows(next(), "logits", plan.dtype, plan.width); }

  Rows teacher() {
    const Object tensor = next();
    return rows(tensor, "the teacher's logits", dtype_of(tensor[NAME("dtype")]), plan.valid_width);
  }

  // Float32 logits may have a 16-bit gradient.
  Rows out() {
    const Object tensor = next();
    const int dtype = plan.dtype == kFloat32 ? dtype_of(tensor[NAME("dtype")]) : plan.dtype;
    return rows(tensor, "the gradient", dtype, plan.width);
  }

  Upstream upstream() {
    const Object given = next();
    return {per_row(given.item(0)), per_row(given.item(1)), per_row(given.item(2)),
            optional<float>(given.item(3), "the totals", plan.totals.weight + 1)};
  }

  Plan plan{};
  Targets targets{};

 private:
  // Floats with any strides, in two or three dimensions, and at least `width` of them in a row.
  Rows rows(const Object& tensor, const char* name, int dtype, int64_t width) const {
    const Object shape = tensor[NAME("shape")], strides = tensor.call(NAME("stride"));
    const int dims = shape.length();
    if ((dims != 2 && dims != 3) || dtype > kFloat16) refuse(tensor, name);
    const int64_t outer = dims == 3 ? shape.item(0).integer() : 1, inner = shape.item(-2).integer();
    if (outer * inner != targets.rows || shape.item(-1).integer() < width) refuse(tensor, name);
    return {address(tensor, name, dtype, targets.rows * width), dtype, inner,
            strides.item(0).integer(), strides.item(-2).integer(), strides.item(-1).integer()};
  }

  // None, one number, or one for each row.
  Strided per_row(const Object& tensor) const {
    if (tensor.absent()) return {};
    const char* name = "the upstream gradient";
    const Object strides = tensor.call(NAME("stride"));
    const bool each_row = strides.length() == 1;
    const int64_t size = each_row ? targets.rows : 1;
    if (count(tensor) != size) refuse(tensor, name);
    return {static_cast<float*>(address(tensor, name, kFloat32, size)), each_row ? strides.item(0).integer() : 0};
  }

  static void* address(const Object& tensor, const char* name, int dtype, int64_t size) {
    if (dtype_of(tensor[NAME("dtype")]) != dtype || !tensor[NAME("is_cpu")].integer() ||
        tensor.call(NAME("is_neg")).integer())
      refuse(tensor, name);
    const int64_t pointer = tensor.call(NAME("data_ptr")).integer();
    const int64_t offset = tensor.call(NAME("storage_offset")).integer();
    // FSDP frees a tensor's storage and leaves its shape: the address then counts from null.
    if (ok() && size && pointer == offset * kElementBytes[dtype])
      PyErr_Format(PyExc_ValueError, "%s has no memory behind it", name);
    return reinterpret_cast<void*>(pointer);
  }

  static void refuse(const Object& tensor, const char* name) {
    const Object dtype = tensor["dtype"], shape = tensor["shape"], device = tensor["device"];
    const Object strides = tensor.call(NAME("stride"));
    if (ok())
      PyErr_Format(PyExc_ValueError, "the CPU kernels cannot take %s as %S, %S with strides %S on %S", name,
                   dtype.get(), shape.get(), strides.get(), device.get());
  }

  const Object tuple_;
  int next_ = 0;
};

}  // namespace shardloss
