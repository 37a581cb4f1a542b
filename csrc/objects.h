// Reading Python objects. The first error stays set, and every later read then does nothing.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <type_traits>

// A name that is made once, so that Python finds it in its cache of attributes.
#define NAME(text) ([] { static PyObject* name = PyUnicode_InternFromString(text); return name; }())

namespace shardloss {

// An owned reference, or null after an error.
class Object {
 public:
  explicit Object(PyObject* owned) : object_(owned) {}
  Object(const Object&) = delete;
  ~Object() { Py_XDECREF(object_); }

  Object operator[](const char* name) const {
    return Object(usable() ? PyObject_GetAttrString(object_, name) : nullptr);
  }
  Object operator[](PyObject* name) const { return Object(usable() ? PyObject_GetAttr(object_, name) : nullptr); }
  Object call(PyObject* method) const {
    return Object(usable() ? PyObject_CallMethodObjArgs(object_, method, nullptr) : nullptr);
  }
  Object item(int index) const { return Object(usable() ? PySequence_GetItem(object_, index) : nullptr); }

  PyObject* get() const { return usable() ? object_ : nullptr; }
  bool absent() const { return !usable() || object_ == Py_None; }
  bool is(const char* text) const { return usable() && PyUnicode_CompareWithASCIIString(object_, text) == 0; }
  int length() const { return usable() ? int(PyObject_Length(object_)) : 0; }
  int64_t integer() const { return absent() ? 0 : PyLong_AsLongLong(object_); }

  template <class Number>
  void into(Number& number) const {
    if constexpr (std::is_floating_point_v<Number>)
      number = absent() ? 0 : Number(PyFloat_AsDouble(object_));
    else
      number = Number(integer());
  }

 private:
  bool usable() const { return object_ && !PyErr_Occurred(); }
  PyObject* object_;
};

// Returns the `Dtype` that a torch.dtype stands for.
int dtype_of(const Object& dtype);

// `pack(plan, fields, faults, ledger, dtype)` returns the bytes of a `Plan`.
PyObject* pack(PyObject*, PyObject* arguments);

}  // namespace shardloss
