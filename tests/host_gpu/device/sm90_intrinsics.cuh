// The host's version of src/cuda/kernels/sm90_intrinsics.cuh.
#pragma once

#include "intrinsics.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "These instructions need sm_90a."
#endif

namespace steppe {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

inline void mbarrier_init(unsigned barrier, int arrivals) { host_gpu::initialize_mbarrier(barrier, arrivals); }
inline void fence_mbarrier_init() { host_gpu::fence_async_proxy(); }
inline void fence_async_proxy() { host_gpu::fence_async_proxy(); }
inline void mbarrier_arrive(unsigned barrier) { host_gpu::arrive_at_mbarrier(barrier); }

inline void mbarrier_arrive_expect_tx(unsigned barrier, int bytes) {
  host_gpu::expect_at_mbarrier(barrier, bytes);
  mbarrier_arrive(barrier);
}

inline void mbarrier_wait(unsigned barrier, int parity) { host_gpu::wait_at_mbarrier(barrier, parity); }

inline void mbarrier_wait_both(unsigned first, int first_parity, unsigned second, int second_parity) {
  mbarrier_wait(first, first_parity);
  mbarrier_wait(second, second_parity);
}

inline void named_barrier_sync(int barrier, int threads) { host_gpu::sync_barrier(barrier, threads); }
inline void named_barrier_arrive(int barrier, int threads) { host_gpu::arrive_at_barrier(barrier, threads); }

inline void prefetch_tensor_map(const TensorMap& /*map*/) {}

inline void tma_prefetch_bulk(const void* from, int bytes) {
  if ((reinterpret_cast<size_t>(from) | bytes) % 16 != 0) host_gpu::trap("a bulk prefetch is not aligned to 16");
}

inline void tma_load_bulk(unsigned to, const void* from, int bytes, unsigned barrier) {
  host_gpu::load_bulk(to, from, bytes, barrier);
}

template <int kRank>
void tma_load_tile(unsigned to, const TensorMap& map, const int (&corner)[kRank], unsigned barrier) {
  host_gpu::load_tensor(to, &map, kRank, corner, nullptr, barrier);
}

inline void tma_load_im2col(unsigned to, const TensorMap& map, int c, int w, int h, int n, int offset_w, int offset_h,
                            unsigned barrier) {
  const int first[] = {c, w, h, n};
  const int offsets[] = {offset_w, offset_h};
  host_gpu::load_tensor(to, &map, 4, first, offsets, barrier);
}

inline void tma_load_im2col(unsigned to, const TensorMap& map, const int (&first)[5], const int (&offsets)[3],
                            unsigned barrier) {
  host_gpu::load_tensor(to, &map, 5, first, offsets, barrier);
}

inline void cluster_arrive() { host_gpu::arrive_in_cluster(); }
inline void cluster_wait() { host_gpu::wait_for_cluster(); }
inline unsigned address_in_peer(unsigned address, int rank) { return host_gpu::shared_address_in(rank, address); }

inline void mbarrier_arrive_in_peer_if(bool guard, unsigned barrier, int rank) {
  if (guard) mbarrier_arrive(address_in_peer(barrier, rank));
}

inline void tma_multicast_bulk(unsigned to, const void* from, int bytes, unsigned barrier, unsigned short blocks) {
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) != 0)
      tma_load_bulk(address_in_peer(to, rank), from, bytes, address_in_peer(barrier, rank));
  }
}

inline void store_to_peer(unsigned to, float a, float b, float c, float d, unsigned barrier) {
  host_gpu::store_remotely(to, {a, b, c, d}, barrier);
}

template <int kRegisters>
void setmaxnreg_dec() {
  static_assert(kRegisters >= 24 && kRegisters <= 256 && kRegisters % 8 == 0);
  __syncwarp();
}

template <int kRegisters>
void setmaxnreg_inc() {
  setmaxnreg_dec<kRegisters>();
}

inline void wgmma_fence() { host_gpu::fence_group_mma(); }
inline void wgmma_commit() { host_gpu::commit_group_mmas(); }

template <int kPending>
void wgmma_wait() {
  host_gpu::wait_for_group_mmas(kPending);
}

inline void fence_accumulator(float& /*sum*/) {}
inline void fence_accumulator(int& /*sum*/) {}

template <OperandType kType, int kN, bool kAccumulates = true>
void wgmma(SumOf<kType> (&sums)[kN / 2], unsigned long long a, unsigned long long b) {
  static_assert(kN % 32 == 0 && kN <= 256);
  host_gpu::start_group_mma({emulated(kType), kN, sums, kAccumulates, a, b, nullptr});
}

template <OperandType kType, int kN>
void wgmma_from_registers(float* sums, const unsigned (&a)[4], unsigned long long b) {
  static_assert(kN == 128 || (kN <= 64 && kN % 16 == 0));
  host_gpu::start_group_mma({emulated(kType), kN, sums, true, 0, b, a});
}

}  // namespace steppe
