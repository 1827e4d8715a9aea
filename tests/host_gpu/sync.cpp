#include "sync.h"

#include <bit>

#include "access.h"

namespace steppe::host_gpu {
namespace {

constexpr unsigned kAllLanes = ~0U;

void learn_of_join() { this_thread().joined |= this_block().joined; }

/// Acts and wakes the lanes, if all are there.
bool close_if_complete(Thread& thread, Warp& warp, std::size_t index) {
  const Warp::Meeting& meeting = warp.meetings[index];
  if (meeting.arrived != (meeting.mask & warp.live)) return false;
  meeting.action(meeting.lanes);
  Thread* first = &thread - thread.index % kWarpSize;
  for (unsigned rest = meeting.arrived; rest != 0; rest &= rest - 1) {
    Thread& lane = first[std::countr_zero(rest)];
    if (&lane != &thread) wake(lane);
  }
  warp.meetings.erase(warp.meetings.begin() + index);
  return true;
}

bool open_if_complete(Block& block, Block::Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : block.live)) return false;
  for (Thread* waiter : barrier.waiters) waiter->tally = {barrier.votes, barrier.arrived};
  wake_all(barrier.waiters);
  barrier.arrived = barrier.votes = 0;
  return true;
}

Block::Barrier& arrive(int id, int threads, bool predicate) {
  Block& block = this_block();
  if (id < 0 || id >= std::ssize(block.barriers)) fault("there is no barrier {}", id);
  if (threads % kWarpSize != 0) fault("barrier {} counts {} threads, which is not whole warps", id, threads);
  Block::Barrier& barrier = block.barriers[id];
  if (barrier.arrived > 0 && barrier.expected != threads) {
    fault("barrier {} is counting to {}, not {} (0 is the whole block)", id, barrier.expected, threads);
  }
  barrier.expected = threads;
  ++barrier.arrived;
  barrier.votes += predicate;
  return barrier;
}

void open_cluster_if_complete() {
  if (cluster.arrived == 0 || cluster.arrived < cluster.live) return;
  cluster.arrived = 0;
  ++cluster.phase;
  wake_all(cluster.waiters);
}

Block::MBarrier& find_mbarrier(unsigned address) {
  Block& block = block_holding(address);
  const auto found = block.mbarriers.find(address & kOffsetMask);
  if (found == block.mbarriers.end()) fault("no mbarrier has been initialised at {:#x}", address);
  return found->second;
}

/// Returns how many threads it woke.
std::size_t advance_if_complete(Block::MBarrier& barrier) {
  if (barrier.pending != 0 || barrier.bytes != 0) return 0;
  barrier.pending = barrier.arrivals;
  barrier.parity ^= 1;
  const std::size_t woken = barrier.waiters.size();
  wake_all(barrier.waiters);
  return woken;
}

struct Exchange {
  unsigned long long value;
  int source = 0;
  unsigned long long result = 0;
};

void exchange_values(const Lanes& lanes) {
  for (void* lane : lanes) {
    if (!lane) continue;
    auto& exchange = *static_cast<Exchange*>(lane);
    const auto* source = static_cast<const Exchange*>(lanes[exchange.source]);
    exchange.result = source ? source->value : ~0ULL;
  }
}

void gather_votes(const Lanes& lanes) {
  unsigned votes = 0;
  for (int i = 0; i < kWarpSize; ++i) {
    if (lanes[i] && static_cast<Exchange*>(lanes[i])->value) votes |= 1U << i;
  }
  for (void* lane : lanes) {
    if (lane) static_cast<Exchange*>(lane)->result = votes;
  }
}

}  // namespace

void meet(unsigned mask, const char* what, void* lane, void (*action)(const Lanes&), bool needs_all) {
  Thread& thread = this_thread();
  Warp& warp = thread.block->warps[thread.index / kWarpSize];
  const int position = thread.index % kWarpSize;
  if ((mask >> position & 1) == 0) fault("the mask {:#x} leaves out the lane that passes it", mask);
  std::size_t index = 0;
  while (index < warp.meetings.size() && (warp.meetings[index].mask != mask || warp.meetings[index].action != action)) {
    ++index;
  }
  if (index == warp.meetings.size()) warp.meetings.push_back({.mask = mask, .needs_all = needs_all, .action = action});
  warp.meetings[index].arrived |= 1U << position;
  warp.meetings[index].lanes[position] = lane;
  if (!close_if_complete(thread, warp, index)) suspend(what, mask);
}

void meet_whole_warp(const char* what, void* lane, void (*action)(const Lanes&)) {
  if (this_block().warps[this_thread().index / kWarpSize].live != kAllLanes) {
    fault("{}, but some of the warp's lanes have ended", what);
  }
  meet(kAllLanes, what, lane, action, /*needs_all=*/true);
}

void leave_barriers(Thread& thread) {
  Block& block = *thread.block;
  Warp& warp = block.warps[thread.index / kWarpSize];
  warp.live &= ~(1U << thread.index % kWarpSize);
  for (std::size_t i = warp.meetings.size(); i-- > 0;) {
    if (warp.meetings[i].needs_all) fault("the lane ends while its warp waits at a matrix instruction");
    close_if_complete(thread, warp, i);
  }
  --block.live;
  open_if_complete(block, block.barriers[0]);
  --cluster.live;
  if (thread.cluster_arrivals > cluster.phase) --cluster.arrived;
  open_cluster_if_complete();
}

void arrive_at_barrier(int id, int threads) { open_if_complete(this_block(), arrive(id, threads, false)); }

int sync_barrier(int id, int threads, Vote vote, bool predicate) {
  Block::Barrier& barrier = arrive(id, threads, predicate);
  std::pair tally{barrier.votes, barrier.arrived};
  if (!open_if_complete(this_block(), barrier)) {
    barrier.waiters.push_back(&this_thread());
    suspend("at barrier {}", id);
    tally = this_thread().tally;
  }
  learn_of_join();
  const auto [votes, voters] = tally;
  return vote == Vote::kCount ? votes : vote == Vote::kAll ? votes == voters : votes > 0;
}

void arrive_in_cluster() {
  require_capability(90, "clusters");
  if (this_thread().cluster_arrivals++ != cluster.phase) fault("the thread arrives twice at the cluster's barrier");
  ++cluster.arrived;
  open_cluster_if_complete();
}

void wait_for_cluster() {
  if (this_thread().cluster_arrivals == 0) fault("the thread waits at the cluster's barrier without having arrived");
  if (this_thread().cluster_arrivals > cluster.phase) {
    cluster.waiters.push_back(&this_thread());
    suspend("at the cluster's barrier");
  }
  learn_of_join();
}

unsigned long long shuffle(unsigned mask, Shuffle mode, unsigned long long value, int operand, int width) {
  const int lane = lane_index();
  const int first = lane & -width;
  const int wanted = mode == Shuffle::kIndex  ? first + (operand & (width - 1))
                     : mode == Shuffle::kUp   ? lane - (operand & 31)
                     : mode == Shuffle::kDown ? lane + (operand & 31)
                                              : lane ^ (operand & 31);
  const bool in_range = mode == Shuffle::kUp ? wanted >= first : wanted < first + width;
  Exchange exchange{value, in_range ? wanted : lane};
  meet(mask, "at a shuffle with mask {:#x}", &exchange, exchange_values);
  return exchange.result;
}

unsigned ballot(unsigned mask, bool predicate) {
  Exchange exchange{predicate};
  meet(mask, "at a vote or __syncwarp with mask {:#x}", &exchange, gather_votes);
  return exchange.result;
}

void initialize_mbarrier(unsigned address, unsigned arrivals) {
  require_capability(80, "mbarriers");
  shared_range(address, 8, 8, "an mbarrier");
  if (arrivals == 0 || arrivals >= 1 << 20) fault("an mbarrier cannot count {} arrivals", arrivals);
  this_block().mbarriers[address & kOffsetMask] = {.arrivals = arrivals, .pending = arrivals};
}

void expect_at_mbarrier(unsigned address, unsigned bytes) { find_mbarrier(address).bytes += bytes; }

void arrive_at_mbarrier(unsigned address) {
  Block::MBarrier& barrier = find_mbarrier(address);
  if (barrier.pending == 0) fault("the mbarrier at {:#x} gets more than its {} arrivals", address, barrier.arrivals);
  --barrier.pending;
  // If the arrival gives a buffer away too soon, its next owner should get to it first.
  if (const std::size_t woken = advance_if_complete(barrier)) give_way(woken);
}

void complete_at_mbarrier(unsigned address, unsigned bytes) {
  Block::MBarrier& barrier = find_mbarrier(address);
  barrier.bytes -= bytes;
  advance_if_complete(barrier);
}

void wait_at_mbarrier(unsigned address, unsigned parity) {
  if (&block_holding(address) != &this_block()) fault("a thread cannot wait at another block's mbarrier");
  Block::MBarrier& barrier = find_mbarrier(address);
  while (barrier.parity == (parity & 1)) {
    barrier.waiters.push_back(&this_thread());
    suspend("at the mbarrier at {:#x}", address & kOffsetMask);
  }
  learn_of_join();
}

}  // namespace steppe::host_gpu
