// What torch's C++ asks of a CUDA runtime, answered with host memory. Python cannot supply these.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

using namespace c10;

namespace {

DeviceIndex devices = 0;
thread_local DeviceIndex current = 0;

// Kernels run as they are called, so streams and events have nothing to order.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return devices; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

std::atomic<size_t> in_use = 0, most_in_use = 0;

// Host memory that counts as the device's for as long as this lives.
struct Counted {
  Storage storage;
  size_t bytes;
  Counted(Storage storage, size_t bytes) : storage(std::move(storage)), bytes(bytes) {
    most_in_use = std::max<size_t>(most_in_use, in_use += bytes);
  }
  ~Counted() { in_use -= bytes; }
};

DataPtr memory_of(const Storage& storage, Device device) {
  auto* owner = new Counted(storage, device.is_cuda() ? storage.nbytes() : 0);
  return {storage.mutable_data(), owner, [](void* kept) { delete static_cast<Counted*>(kept); }, device};
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    return memory_of(Storage({}, bytes, GetDefaultCPUAllocator()), {kCUDA, current});
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} device_memory;

std::mutex pinning;
auto& pinned = *new std::map<const void*, DataPtr>;  // never destroyed, since tensors outlive statics

struct PinnedMemory : DeviceMemory {
  static void release(void* address) {
    std::lock_guard lock(pinning);
    pinned.erase(address);
  }
  DataPtr allocate(size_t bytes) override {
    DataPtr memory = GetDefaultCPUAllocator()->allocate(bytes + 1);  // an empty tensor needs an address too
    void* address = memory.get();
    std::lock_guard lock(pinning);
    pinned[address] = std::move(memory);
    return {address, address, release, kCPU};
  }
} pinned_memory;

struct DeviceGenerator : at::CPUGeneratorImpl {
  explicit DeviceGenerator(DeviceIndex index) { device_ = Device(kCUDA, index); }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return devices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<DeviceGenerator>(index); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(pinning);
    return pinned.count(address);
  }
};

}  // namespace

extern "C" {

void install(int count) {
  devices = count;
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  SetAllocator(kCUDA, &device_memory, /*priority=*/255);
  // torch chose its hooks at import, for good. They have no state, so ours fit in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

// Makes `alias` a view of the memory of `tensor` that says it is on the GPU `index`, or for -1 on the host.
void share(TensorImpl* alias, TensorImpl* tensor, int index) {
  Device device = index < 0 ? Device(kCPU) : Device(kCUDA, index);
  size_t bytes = tensor->storage().nbytes();
  DataPtr memory = memory_of(tensor->storage(), device);
  Allocator* allocator = index < 0 ? GetDefaultCPUAllocator() : &device_memory;
  alias->set_storage_keep_dtype(Storage({}, bytes, std::move(memory), allocator, /*resizable=*/true));
  alias->_change_backend_component_keys(device);
  alias->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  alias->_set_conj(tensor->is_conj());
  alias->_set_neg(tensor->is_neg());
}

size_t peak_bytes() { return most_in_use; }

void reset_peak() { most_in_use = in_use.load(); }

// cudaHostRegister and cudaHostUnregister.
int pin(void* address, size_t, int) {
  std::lock_guard lock(pinning);
  return !pinned.emplace(address, DataPtr()).second;
}

int unpin(void* address) {
  std::lock_guard lock(pinning);
  return !pinned.erase(address);
}

// So that it promotes as a Python number does.
void mark_as_number(TensorImpl* tensor) { tensor->set_wrapped_number(true); }

void resize(StorageImpl* storage, size_t bytes) {
  DataPtr memory = device_memory.allocate(bytes);
  memory.unsafe_set_device(storage->device());
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(memory.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(bytes);
}
}
