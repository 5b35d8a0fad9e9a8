// A simulated accelerator for torch. See simulated.py.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <future>
#include <map>
#include <queue>
#include <thread>

namespace {

const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

struct Counts {
  std::atomic<int64_t> kernels, queued_copies, blocking_copies;
} counts;

// Streams.

// An event is ready once its stream has run all that was queued before it.
using Event = std::shared_future<void>;

class Stream {
 public:
  Stream() { std::thread(&Stream::Run, this).detach(); }

  Event Queue(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    last_ = work_.emplace(std::move(work), std::promise<void>()).second.get_future();
    more_.notify_one();
    return last_;
  }

  Event Record() {
    std::lock_guard lock(mutex_);
    return last_;
  }

 private:
  // Work that throws ends the process, as a faulty kernel ends a real context.
  void Run() {
    c10::InferenceMode may_write_any_tensor;
    while (true) {
      std::unique_lock lock(mutex_);
      more_.wait(lock, [this] { return !work_.empty(); });
      auto [work, done] = std::move(work_.front());
      work_.pop();
      lock.unlock();
      work();
      work = nullptr;
      done.set_value();
    }
  }

  std::mutex mutex_;
  std::condition_variable more_;
  std::queue<std::pair<std::function<void()>, std::promise<void>>> work_;
  Event last_;
};

bool IsReady(const Event& event) {
  return !event.valid() || event.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Await(const Event& event) {
  if (event.valid()) event.wait();
}

// Like CUDA's, the streams come from a fixed pool. Number 0 is the default.
Stream& StreamOf(c10::StreamId id) {
  static auto* streams = new std::array<Stream, 33>;
  return streams->at(id);
}

thread_local c10::StreamId current = 0;

Event Queue(std::function<void()> work) { return StreamOf(current).Queue(std::move(work)); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream Named(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static Event Of(void* event) { return event ? *static_cast<Event*>(event) : Event(); }

  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return Named(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return Named(0); }
  c10::Stream exchangeStream(c10::Stream next) const override { return Named(std::exchange(current, next.id())); }
  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<int> made;
    return Named(1 + made++ % 32);
  }
  bool queryStream(const c10::Stream& s) const override { return IsReady(StreamOf(s.id()).Record()); }
  void synchronizeStream(const c10::Stream& s) const override { Await(StreamOf(s.id()).Record()); }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event(StreamOf(s.id()).Record())));
  }
  void block(void* event, const c10::Stream& s) const override {
    StreamOf(s.id()).Queue([awaited = Of(event)] { Await(awaited); });
  }
  bool queryEvent(void* event) const override { return IsReady(Of(event)); }
  void synchronizeEvent(void* event) const override { Await(Of(event)); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

// Memory.

constexpr size_t kSpace = size_t{1} << 38, kPage = 1 << 16;

// Tensors have their addresses in the lower half, which is never accessible. Their bytes are at the same
// place in the upper half. Addresses are not used twice, and a gap follows each allocation.
char* const space =
    static_cast<char*>(mmap(nullptr, 2 * kSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

struct DeviceMemory final : c10::Allocator {
  struct Pages {
    char* start;
    size_t size;
  };

  c10::DataPtr allocate(size_t bytes) override {
    static std::atomic<size_t> used, made;
    size_t skew = made++ % 8 * 512, size = (skew + bytes) / kPage * kPage + kPage;  // CUDA's allocator aligns to 512.
    size_t offset = used.fetch_add(size + kPage);
    TORCH_CHECK(offset + size < kSpace, "the simulated device is out of memory");
    auto* pages = new Pages{space + kSpace + offset, size};
    TORCH_CHECK(mprotect(pages->start, size, PROT_READ | PROT_WRITE) == 0);
    return {space + offset + skew, pages, Free, kDevice};
  }

  static void Free(void* context) {
    std::unique_ptr<Pages> pages(static_cast<Pages*>(context));
    mmap(pages->start, pages->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
} device_memory;

class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& Get() {
    static auto* memory = new PinnedMemory;
    return *memory;
  }

  bool Pin(const void* start, size_t bytes) {
    std::lock_guard lock(mutex_);
    return ends_.emplace(static_cast<const char*>(start), static_cast<const char*>(start) + bytes).second;
  }

  bool Unpin(const void* start) {
    std::lock_guard lock(mutex_);
    return ends_.erase(static_cast<const char*>(start));
  }

  bool Has(const void* byte) {
    std::lock_guard lock(mutex_);
    auto after = ends_.upper_bound(static_cast<const char*>(byte));
    return after != ends_.begin() && byte < std::prev(after)->second;
  }

  static void Free(void* start) {
    Get().Unpin(start);
    free(start);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* start = malloc(bytes + 1);
    Pin(start, bytes + 1);
    return {start, start, Free, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

 private:
  std::mutex mutex_;
  std::map<const char*, const char*> ends_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::Get().Has(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory::Get(); }
};

// Returns a tensor's bytes as a CPU tensor. Like a queued kernel, that keeps alive the memory of torch's own
// allocators for the device, and no other.
at::Tensor Bytes(const at::Tensor& t) {
  bool is_ours = !t.is_cpu() || t.storage().data_ptr().get_deleter() == PinnedMemory::Free;
  char* first = static_cast<char*>(t.data_ptr()) + (t.is_cpu() ? 0 : kSpace);
  auto keep = [storage = is_ours ? t.storage() : c10::Storage()](void*) {};
  return at::from_blob(first, t.sizes(), t.strides(), keep, at::dtype(t.dtype()));
}

// Operators.

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor Empty(c10::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_memory, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> type,
                        std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys, c10::dtype_or_default(type));
}

at::Tensor& SetStorage(at::Tensor& t, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                       c10::IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return t;
}

// As with CUDA, a copy to or from the host is only queued if it is of one run of pinned memory.
at::Tensor Copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const at::Tensor& host = from.is_cpu() ? from : to;
  Event over = Queue([from = Bytes(from), to = Bytes(to)] { to.copy_(from); });
  if (!host.is_cpu()) {
    counts.kernels++;
  } else if (non_blocking && from.is_contiguous() && to.is_contiguous() && PinnedMemory::Get().Has(host.data_ptr())) {
    counts.queued_copies++;
  } else {
    counts.blocking_copies++;
    Await(over);
  }
  return to;
}

at::Tensor CopyAndResize(const at::Tensor& from, const at::Tensor& to) {
  at::Tensor result = to, fresh = Empty(from.sizes(), to.scalar_type(), {}, {}, {}, {});
  if (to.sizes() != from.sizes()) SetStorage(result, fresh.storage(), 0, from.sizes(), {});
  return Copy(from, result, false);
}

c10::IValue AsArgumentOfKernel(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& t = value.toTensor();
    TORCH_CHECK(!t.is_cpu() || t.dim() == 0, "a kernel was given host memory");
    return t.is_cpu() ? t : Bytes(t);
  }
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(AsArgumentOfKernel(element));
  return list;
}

// An operator that writes to memory which it is given is queued as one kernel, and runs with the CPU's code.
// Any other takes its arguments to the host and back, which counts as blocking copies.
void AnyOther(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  auto given = stack->end() - parameters.size();
  auto written = std::ranges::find_if(parameters, [](auto& p) { return p.alias_info() && p.alias_info()->isWrite(); });
  c10::IValue result = written == parameters.end() ? c10::IValue() : given[written - parameters.begin()];
  if (op.schema().returns().size() != 1 || !result.isTensor() || !result.toTensor().numel()) {
    return at::native::cpu_fallback(op, stack);
  }
  torch::jit::Stack arguments;
  std::transform(given, stack->end(), std::back_inserter(arguments), AsArgumentOfKernel);
  Queue([op, arguments]() mutable { op.callBoxed(&arguments); });
  counts.kernels++;
  stack->erase(given, stack->end());
  stack->push_back(result);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("set_.source_Storage_storage_offset", SetStorage);
  library.impl("_copy_from", Copy);
  library.impl("_copy_from_and_resize", CopyAndResize);
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<AnyOther>()); }

TORCH_LIBRARY(simulated, library) {
  c10::SetAllocator(kDevice.type(), &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("bytes", Bytes);
  library.def("pin", [](int64_t start, int64_t bytes) { return PinnedMemory::Get().Pin((void*)start, bytes); });
  library.def("unpin", [](int64_t start) { return PinnedMemory::Get().Unpin((void*)start); });
  library.def("call_later", [](int64_t function, int64_t argument) {
    Queue([=] { reinterpret_cast<void (*)(int64_t)>(function)(argument); });
  });
  library.def("take_counts", []() -> std::vector<int64_t> {
    return {counts.kernels.exchange(0), counts.queued_copies.exchange(0), counts.blocking_copies.exchange(0)};
  });
}
