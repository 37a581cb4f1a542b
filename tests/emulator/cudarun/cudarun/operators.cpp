// ATen's CUDA kernels, replaced by its CPU kernels on the same memory, with CUDA's rules on
// devices.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "streams.h"

using at::Tensor, c10::IValue, c10::OperatorHandle, torch::jit::Stack;

namespace {

template <class F>
IValue map_tensors(const IValue& value, const F& f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& each : value.toListRef()) mapped.push_back(map_tensors(each, f));
  return mapped;
}

template <class F>
void for_tensors(const IValue& value, const F& f) {
  map_tensors(value, [&](const Tensor& t) { return f(t), t; });
}

Tensor on_host(const Tensor& t) {
  if (!t.is_cuda()) return t;
  auto options = at::TensorOptions().dtype(t.dtype());
  if (!t.numel()) return at::empty_strided(t.sizes(), t.strides(), options);
  TORCH_CHECK(t.storage().data(), "illegal memory access: the tensor's storage was freed");
  Tensor alias =
      at::from_blob(const_cast<void*>(t.const_data_ptr()), t.sizes(), t.strides(), options);
  alias._set_conj(t.is_conj()), alias._set_neg(t.is_neg());
  return alias;
}

Tensor on_meta(const Tensor& t) {
  return t.is_cpu() && t.dim() == 0
             ? t
             : at::empty_strided(t.sizes(), t.strides(), t.options().device(at::kMeta));
}

size_t touched(const Tensor& t) {
  size_t size = t.element_size();
  for (int64_t d = 0; d < t.dim(); d++) size *= t.stride(d) || !t.size(d) ? t.size(d) : 1;
  return size;
}

thread_local std::pair<double, int> product;  // the last one's operations, and its factors' size

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

const IValue* named(const OperatorHandle& op, const Stack& args, const char* name) {
  auto index = op.schema().argumentIndexWithName(name);
  return index ? &args[*index] : nullptr;
}

// As cuBLAS does, it adds the terms in float32. An H100 rounds that product before it adds it to a
// matrix, which a bias becomes unless PyTorch can fuse it into a contiguous result.
void multiply(const OperatorHandle& op, Stack& args, bool dry) {
  const std::string& name = op.operator_name().name;
  bool adds = name.find("add") != std::string::npos;
  Tensor self = args[0].toTensor(), a = args[adds].toTensor(), b = args[adds + 1].toTensor();
  const IValue *asked = named(op, args, "out_dtype"), *given = named(op, args, "out");
  auto dtype = asked ? asked->toScalarType() : a.scalar_type();
  Tensor out = given ? given->toTensor() : name.back() == '_' ? self : Tensor();
  TORCH_CHECK(a.dtype() == b.dtype(),
              "expected mat1 and mat2 to have the same dtype, but got: ", a.dtype(),
              " != ", b.dtype());
  TORCH_CHECK(!c10::isIntegralType(a.scalar_type(), true), "\"addmm_cuda\" not implemented for '",
              a.scalar_type(), "'");
  TORCH_CHECK(dtype == a.scalar_type() || (dtype == at::kFloat && a.element_size() == 2),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  TORCH_CHECK(!out.defined() || out.scalar_type() == dtype, "Expected out tensor to have dtype ",
              dtype, ", but got ", out.dtype(), " instead");
  TORCH_CHECK(!adds || self.scalar_type() == dtype || self.dtype() == a.dtype(),
              "self and mat2 must have the same dtype");
  TORCH_CHECK(a.dim() == b.dim() && a.dim() == 2 + (name[6] == 'b') && a.size(-1) == b.size(-2),
              "mat1 and mat2 shapes cannot be multiplied (", a.sizes(), " and ", b.sizes(), ")");
  product = {2.0 * a.numel() * b.size(-1), a.element_size()};
  auto wide = c10::promoteTypes(dtype, at::kFloat);
  Tensor result = a.to(wide).matmul(b.to(wide));
  if (adds && !dry) {
    at::Scalar beta = named(op, args, "beta")->toScalar();
    result.mul_(named(op, args, "alpha")->toScalar());
    bool is_fused = self.dim() == 1 && beta.equal(1) && (!out.defined() || out.is_contiguous());
    if (!is_fused) result = result.to(dtype).to(wide);
    if (!beta.equal(0)) result.add_(self.to(wide), beta);
  }
  args = {out.defined() ? out.resize_(result.sizes()).copy_(result) : result.to(dtype)};
}

// FP8 factors with one scale each, by the rules of PyTorch and cuBLASLt on sm_90.
void multiply_scaled(const OperatorHandle& op, Stack& args) {
  Tensor a = args[0].toTensor(), b = args[1].toTensor();
  const IValue *asked = named(op, args, "out_dtype"), *given = named(op, args, "out");
  auto dtype = asked->isNone() ? a.scalar_type() : asked->toScalarType();
  Tensor out = given ? given->toTensor() : Tensor();
  auto is_aligned_by_rows = [](const Tensor& t) {
    auto size = t.element_size();
    return t.stride(1) == 1 && t.stride(0) >= t.size(1) && t.stride(0) * size % 16 == 0 &&
           (t.is_meta() || reinterpret_cast<uintptr_t>(t.const_data_ptr()) % 16 == 0);
  };
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0),
              "mat1 and mat2 shapes cannot be multiplied (", a.sizes(), " and ", b.sizes(), ")");
  TORCH_CHECK(b.size(0) % 16 == 0 && b.size(1) % 16 == 0, "mat2's sizes must be divisible by 16");
  for (const Tensor& factor : {a, b})
    TORCH_CHECK(factor.dtype() == at::kFloat8_e4m3fn || factor.dtype() == at::kFloat8_e5m2,
                "the factors must be e4m3 or e5m2, not ", factor.dtype());
  TORCH_CHECK(a.dtype() != at::kFloat8_e5m2 || b.dtype() != at::kFloat8_e5m2,
              "cuBLASLt cannot multiply two Float8_e5m2 matrices");
  TORCH_CHECK(is_aligned_by_rows(a) && is_aligned_by_rows(b.t()),
              "cuBLASLt multiplies only row-major by column-major matrices, aligned to 16 bytes");
  TORCH_CHECK(!out.defined() || (out.dtype() == dtype && is_aligned_by_rows(out)),
              "out must have out_dtype, and rows that are aligned to 16 bytes");
  for (const Tensor& scale : {args[2].toTensor(), args[3].toTensor()})
    TORCH_CHECK(scale.numel() == 1 && scale.dtype() == at::kFloat,
                "cudarun takes one float32 scale for each factor");
  bool is_plain = args[4].isNone() && args[5].isNone() && !args[7].toBool();
  TORCH_CHECK(is_plain && c10::elementSize(dtype) > 1,
              "cudarun's _scaled_mm has no bias, FP8 result or fast accumulation");
  product = {2.0 * a.numel() * b.size(1), 1};
  Tensor result = a.to(at::kFloat).matmul(b.to(at::kFloat));
  result.mul_(args[2].toTensor().mul(args[3].toTensor()).sum());
  args = {out.defined() ? out.resize_(result.sizes()).copy_(result) : result.to(dtype)};
}

void compute(const OperatorHandle& op, Stack& args, bool dry) {
  static const std::set<std::string> products = {"aten::mm",     "aten::bmm",     "aten::addmm",
                                                 "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"};
  const std::string& name = op.operator_name().name;
  c10::impl::ForceDispatchKeyGuard plain(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  at::DisableRecordFunctionGuard unrecorded;
  if (products.count(name)) return multiply(op, args, dry);
  if (name == "aten::_scaled_mm") return multiply_scaled(op, args);
  if (name == "aten::_assert_async" && args.size() > 1)
    TORCH_CHECK(args[1].toStringRef().size() < 255, "Message length must be smaller than 255");
  // Only CUDA's softmax goes between float16 and float32.
  bool widens = (name == "aten::_softmax" || name == "aten::_log_softmax") && args[2].toBool();
  bool narrows = name.find("softmax_backward_data") != std::string::npos &&
                 args[3].toScalarType() != args[0].toTensor().scalar_type();
  if (widens) args[0] = args[0].toTensor().to(at::kFloat), args[2] = false;
  if (narrows) args[3] = at::kFloat;
  op.redispatchBoxed(c10::DispatchKeySet(dry ? c10::DispatchKey::Meta : c10::DispatchKey::CPU),
                     &args);
  if (narrows) args[0] = args[0].toTensor().to(at::kHalf);
}

// Lends the CPU's generator the state of the device's, for one operation.
struct Seeded {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor before = host.get_state();
  explicit Seeded(at::Generator device) {
    host.set_current_seed(
        (device.current_seed() * 0x9e3779b97f4a7c15 + device.get_offset() * 0xbf58476d1ce4e5b9) >>
        32);
    device.set_offset(device.get_offset() + 4);
  }
  ~Seeded() { host.set_state(before); }
};

// Raises as CUDA's kernels do, and says whether theirs would make the host wait.
bool check_devices(const OperatorHandle& op, const Stack& args, c10::Device device) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::copy_")
    return args[0].toTensor().is_cuda() != args[1].toTensor().is_cuda() && !args[2].toBool() &&
           args[0].toTensor().numel();
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  bool waits = !indexes && (op.hasTag(at::Tag::dynamic_output_shape) ||
                            op.hasTag(at::Tag::data_dependent_output));
  if (const IValue* size = named(op, args, "output_size")) waits &= size->isNone();
  for (size_t i = 0; i < args.size(); i++)
    for_tensors(args[i], [&](const Tensor& t) {
      bool is_index = indexes && i == 1,
           is_scalar = t.is_cpu() && t.dim() == 0 && !is_written(op.schema().arguments()[i]);
      bool fills = name == "aten::_index_put_impl_" && args[2].toTensor().numel() == 1 &&
                   args[2].toTensor().is_cpu() && !args[3].toBool();
      waits |= is_index && (t.is_cpu() || (t.element_size() == 1 && !fills));
      TORCH_CHECK(t.device() == device || is_scalar || (is_index && t.is_cpu()) ||
                      name == "aten::_foreach_copy_",
                  "Expected all tensors to be on the same device, but ", name, " found ", device,
                  " and ", t.device());
    });
  return waits;
}

void stand_in(const OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Stack args(stack->end() - schema.arguments().size(), stack->end()), local;
  torch::jit::drop(*stack, args.size());
  std::optional<c10::Device> device;
  bool dry = false;
  double bytes = 0;
  for (const IValue& each : args)
    for_tensors(each, [&](const Tensor& t) {
      if (!t.is_cuda()) return;
      device = device.value_or(t.device());
      dry |= cudarun_dry && t.is_floating_point() && t.nbytes() > LARGE;
      bytes += touched(t);
    });
  for (const IValue& each : args)
    if (each.isDevice() && !device) device = each.toDevice();
  c10::cuda::CUDAGuard guard(*device);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (check_devices(op, args, guard.current_device())) c10::cuda::stream_synchronize(stream);
  cudarun_reach(stream);
  product = {};

  std::map<const void*, Tensor> aliases;
  std::optional<at::Generator> generator;
  for (const IValue& each : args) {
    if (each.isGenerator()) generator = each.toGenerator();
    local.push_back(each.isGenerator() ? IValue()
                    : each.isDevice()
                        ? IValue(c10::Device(at::kCPU))
                        : map_tensors(each, [&](const Tensor& t) {
                            Tensor& alias = aliases[t.unsafeGetTensorImpl()];
                            return alias.defined() ? alias : alias = dry ? on_meta(t) : on_host(t);
                          }));
  }
  TORCH_CHECK(!generator || generator->device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  Stack results = local;
  {
    std::optional<Seeded> seeded;
    if (op.hasTag(at::Tag::nondeterministic_seeded) && !cudarun_capturing(stream))
      seeded.emplace(
          generator.value_or(at::globalContext().defaultGenerator(guard.current_device())));
    compute(op, results, dry);
  }

  // What the kernel allocated moves to the device: its results, and `out` tensors that were empty.
  std::vector<Tensor> made;
  auto moved = [&](const Tensor& from, const Tensor& to) {
    bytes += touched(to);
    if (!from.is_meta()) on_host(to).copy_(from);
    return on_host(to);
  };
  at::DisableRecordFunctionGuard unrecorded;
  for (size_t i = 0; i < args.size(); i++)
    if (is_written(schema.arguments()[i]) && args[i].isTensor() && args[i].toTensor().is_cuda()) {
      const Tensor &out = args[i].toTensor(), &filled = local[i].toTensor();
      if (out.sizes() != filled.sizes()) local[i] = moved(filled, out.resize_(filled.sizes()));
    }
  for (size_t i = 0; i < results.size(); i++) {
    const c10::Argument& result = schema.returns()[i];
    auto source =
        std::find_if(schema.arguments().begin(), schema.arguments().end(), [&](auto& argument) {
          return is_written(result) && argument.alias_info() &&
                 *argument.alias_info() == *result.alias_info();
        });
    stack->push_back(source != schema.arguments().end()
                         ? args[source - schema.arguments().begin()]
                         : map_tensors(results[i], [&](const Tensor& t) {
                             auto options = t.options().device(guard.current_device());
                             Tensor on_device =
                                 t.is_non_overlapping_and_dense()
                                     ? at::empty_strided(t.sizes(), t.strides(), options)
                                     : at::empty(t.sizes(), options);
                             made.push_back(moved(t, on_device));
                             return on_device;
                           }));
  }
  cudarun_count_launch(bytes, product.first, product.second);
  if (cudarun_capturing(stream) && !dry)
    record([op, local, made] {
      Stack again = local;
      compute(op, again, false);
      auto next = made.begin();
      for (size_t i = 0; i < again.size(); i++)
        if (!is_written(op.schema().returns()[i]))
          for_tensors(again[i], [&](const Tensor& t) { (next++)->copy_(t); });
    });
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};
}  // namespace

extern "C" void cudarun_replace(const char* space, const char* name) {
  static auto& libraries = *new std::map<std::string, torch::Library>;
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto library = libraries
                     .try_emplace(space, torch::Library::IMPL, space, c10::DispatchKey::CUDA,
                                  __FILE__, __LINE__)
                     .first;
  library->second.impl(name, torch::CppFunction::makeFromBoxedFunction<&stand_in>());
}
