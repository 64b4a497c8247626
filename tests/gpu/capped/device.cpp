// A torch device whose memory is host memory with a cap. Operators run on CPU copies, and their results are allocated
// here. So all that a GPU would hold between operators counts, and an operator's own workspace does not.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
std::atomic<int64_t> in_use{0}, cap{INT64_MAX};

struct Block {
  std::vector<char> bytes;
  explicit Block(size_t size) : bytes(size + 1) { in_use += size; }
  ~Block() { in_use -= bytes.size() - 1; }
};

struct CappedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    // With the figures of CUDA's message, in its words.
    TORCH_CHECK_WITH(OutOfMemoryError, in_use + int64_t(size) <= cap, "Device out of memory. Tried to allocate ", size,
                     " bytes. ", cap - in_use, " bytes is free. ", in_use.load(), " bytes is allocated by PyTorch.");
    auto* block = new Block(size);
    return {block->bytes.data(), block, [](void* held) { delete static_cast<Block*>(held); }, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} allocator;

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

at::Tensor strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                   std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, c10::dtype_or_default(dtype));
}

at::Tensor dense(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

at::Tensor& point_at(at::Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef sizes,
                     at::IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  strides.size() == sizes.size() ? inner->set_sizes_and_strides(sizes, strides) : inner->set_sizes_contiguous(sizes);
  return tensor;
}

at::Tensor& point_at_all(at::Tensor& tensor, at::Storage storage) {
  int64_t count = storage.nbytes() / tensor.element_size();
  return point_at(tensor, std::move(storage), 0, {count}, {1});
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    at::Tensor same = tensor, fresh = dense(sizes, tensor.scalar_type(), {}, {}, {}, {});
    point_at(same, fresh.storage(), 0, sizes, fresh.strides());
  }
  return tensor;
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  auto on_host = [](const at::Tensor& each) {
    return at::from_blob(each.data_ptr(), each.sizes(), each.strides(), at::TensorOptions(each.dtype()));
  };
  on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), false);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    bool is_stray = argument.isTensor() && argument.toTensor().defined() && argument.toTensor().is_cpu();
    TORCH_CHECK(!(is_stray && argument.toTensor().dim()),
                "Expected all tensors to be on the same device, but found at least two devices in ", op.operator_name());
  }
  at::native::cpu_fallback(op, stack);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

TORCH_LIBRARY(capped, library) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("set_cap", [](int64_t bytes) { cap = bytes; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", dense);
  library.impl("empty_strided", strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", point_at_all);
  library.impl("set_.source_Storage_storage_offset", point_at);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}
