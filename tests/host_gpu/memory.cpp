// Allocations, and virtual memory.
#include <cstring>
#include <new>

#include "api.h"
#include "base/pages.h"
#include "base/system.h"
#include "capture.h"
#include "host_system.h"
#include "regions.h"
#include "stream.h"

namespace steppe::host_gpu {
namespace {

constexpr std::size_t kTotalBytes = std::size_t{8} << 30;
constexpr std::size_t kAlignment = 256;
constexpr std::size_t kPageBytes = 2 << 20;

struct Physical {
  std::size_t size;
  int device;
  bool has_been_mapped = false;
};
using Physicals = Handles<CUmemGenericAllocationHandle, Physical>;

struct Ledger {
  /// A reservation's start and size; what the system gave begins up to a page earlier.
  std::map<CUdeviceptr, std::pair<std::size_t, std::byte*>> reservations;
  std::map<CUdeviceptr, Physical> mappings;
  std::size_t used = 0;
};
Ledger& ledger = *new Ledger;

void charge(std::size_t bytes) {
  if (bytes > kTotalBytes - ledger.used) refuse(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  ledger.used += bytes;
}

void open_region(CUdeviceptr begin, std::size_t bytes, Region::Kind kind, int device) {
  std::memset(reinterpret_cast<void*>(begin), kPoison, bytes);
  add_region(begin, bytes, kind, device);
}

CUdeviceptr allocate(std::size_t bytes, Region::Kind kind) {
  const int device = current_device();
  require(bytes > 0, "an allocation cannot be empty");
  charge(bytes);
  // The slack keeps an overrun from reaching a neighbour.
  void* start = operator new ((bytes / kAlignment + 2) * kAlignment, std::align_val_t{kAlignment}, std::nothrow);
  if (!start) refuse(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  open_region(reinterpret_cast<CUdeviceptr>(start), bytes, kind, device);
  return reinterpret_cast<CUdeviceptr>(start);
}

void release(CUdeviceptr address, Region::Kind kind) {
  if (address == 0) return;
  finish_all_streams();
  const Region* region = find_region(address);
  require(region && region->begin == address && region->kind == kind, "{:#x} is not such an allocation", address);
  ledger.used -= region->size;
  remove_region(address);
  operator delete (reinterpret_cast<void*>(address), std::align_val_t{kAlignment});
}

void require_pages(CUdeviceptr address, std::size_t bytes) {
  require(bytes > 0 && (address | bytes) % kPageBytes == 0, "{} bytes at {:#x} are not whole pages", bytes, address);
}

/// Calls `visit` with each of the whole mappings that make up the range.
void for_each_mapping(CUdeviceptr address, std::size_t bytes, const std::function<void(CUdeviceptr, Physical)>& visit) {
  require_pages(address, bytes);
  for (const CUdeviceptr end = address + bytes; address < end;) {
    const auto found = ledger.mappings.find(address);
    require(found != ledger.mappings.end() && address + found->second.size <= end, "no mapping at {:#x}", address);
    const Physical physical = found->second;
    visit(address, physical);
    address += physical.size;
  }
}

}  // namespace
}  // namespace steppe::host_gpu

using namespace steppe;
using namespace steppe::host_gpu;

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  return call([&] { *bytes = kTotalBytes; });
}

CUresult cuMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  return call([&] {
    *free_bytes = kTotalBytes - ledger.used;
    *total_bytes = kTotalBytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return call([&] {
    require_capture_allows("cuMemAlloc");
    *address = allocate(bytes, Region::Kind::kDevice);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call([&] {
    require_capture_allows("cuMemFree");
    release(address, Region::Kind::kDevice);
  });
}

CUresult cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return call([&] {
    require_capture_allows("cuMemHostAlloc");
    *address = reinterpret_cast<void*>(allocate(bytes, Region::Kind::kPinned));
  });
}

CUresult cuMemFreeHost(void* address) {
  return call([&] {
    require_capture_allows("cuMemFreeHost");
    release(reinterpret_cast<CUdeviceptr>(address), Region::Kind::kPinned);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    const Region* region = find_region(address);
    require(region != nullptr, "the driver does not know {:#x}", address);
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(value) = region->device;
    } else if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<unsigned*>(value) =
          region->kind == Region::Kind::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    } else {
      refuse(CUDA_ERROR_NOT_SUPPORTED, "pointer attribute {} is not emulated", static_cast<int>(attribute));
    }
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  for (unsigned i = 0; i < count; ++i) {
    if (cuPointerGetAttribute(values[i], attributes[i], address) != CUDA_SUCCESS)
      *static_cast<unsigned*>(values[i]) = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call([&] { *bytes = kPageBytes; });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long /*flags*/) {
  return call([&] {
    require_pages(0, bytes);
    // Under WDDM a process has 40 bits of GPU addresses.
    std::size_t reserved = bytes;
    for (const auto& [begin, reservation] : ledger.reservations) reserved += reservation.first;
    std::byte* start = kIsWindows && reserved > std::size_t{1} << 40 ? nullptr : reserve_pages(bytes + kPageBytes);
    if (start == nullptr) refuse(CUDA_ERROR_OUT_OF_MEMORY, "out of address space");
    *address = (reinterpret_cast<CUdeviceptr>(start) + kPageBytes - 1) / kPageBytes * kPageBytes;
    ledger.reservations[*address] = {bytes, start};
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  return call([&] {
    require_capture_allows("cuMemAddressFree");
    const auto found = ledger.reservations.find(address);
    require(found != ledger.reservations.end() && found->second.first == bytes, "no such reservation");
    require(ledger.mappings.lower_bound(address) == ledger.mappings.lower_bound(address + bytes), "it is still mapped");
    free_pages(found->second.second, bytes + kPageBytes);
    ledger.reservations.erase(found);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  return call([&] {
    require_capture_allows("cuMemCreate");
    require_pages(0, bytes);
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "the allocation's type is not set");
    require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the allocation is not on a device");
    charge(bytes);
    *handle = Physicals::add(std::make_shared<Physical>(Physical{bytes, properties->location.id}));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call([&] {
    const Physical& physical = *Physicals::find(handle);
    if (!physical.has_been_mapped) ledger.used -= physical.size;
    Physicals::remove(handle);
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  return call([&] {
    require_capture_allows("cuMemMap");
    Physical& physical = *Physicals::find(handle);
    require_pages(address, bytes);
    require(offset == 0 && bytes == physical.size, "an allocation must be mapped whole");
    require(!physical.has_been_mapped, "mapping an allocation twice is not emulated");
    auto reserved = ledger.reservations.upper_bound(address);
    require(reserved != ledger.reservations.begin(), "{:#x} is not reserved", address);
    --reserved;
    require(address + bytes <= reserved->first + reserved->second.first, "the mapping passes its reservation's end");
    auto before = ledger.mappings.lower_bound(address + bytes);
    if (before != ledger.mappings.begin()) {
      --before;
      require(before->first + before->second.size <= address, "{:#x} is mapped already", address);
    }
    physical.has_been_mapped = true;
    ledger.mappings.emplace(address, physical);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access, std::size_t count) {
  return call([&] {
    require_capture_allows("cuMemSetAccess");
    require(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "only full access is emulated");
    for_each_mapping(address, bytes, [](CUdeviceptr begin, Physical physical) {
      if (find_region(begin)) return;
      if (!commit_pages(reinterpret_cast<std::byte*>(begin), physical.size))
        refuse(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
      open_region(begin, physical.size, Region::Kind::kMapped, physical.device);
    });
  });
}

// Unlike cuMemFree, it does not wait for work that still uses the memory.
CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  return call([&] {
    require_capture_allows("cuMemUnmap");
    for_each_mapping(address, bytes, [](CUdeviceptr begin, Physical physical) {
      remove_region(begin);
      decommit_pages(reinterpret_cast<std::byte*>(begin), physical.size);
      ledger.mappings.erase(begin);
      ledger.used -= physical.size;
    });
  });
}
