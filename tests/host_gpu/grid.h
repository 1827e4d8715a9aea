// Runs a launch: one cluster after another, with a fiber for each thread that has to wait.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "chip.h"
#include "device/runtime.h"
#include "fiber.h"

namespace steppe::host_gpu {

constexpr int kWarpSize = 32;
constexpr int kWarpgroupSize = 128;
/// More would need an attribute that not every chip honours.
constexpr int kMostBlocksInCluster = 8;

/// Names a launch. Later launches have greater numbers.
using Serial = std::uint32_t;

struct Grid {
  std::string name;
  const Entry* entry = nullptr;
  const Chip* chip = nullptr;
  Index3 blocks{1, 1, 1};
  Index3 threads{1, 1, 1};
  Index3 cluster{1, 1, 1};
  unsigned shared_bytes = 0;
  std::vector<std::byte> parameter;
};

/// The earlier launches that could still be running on a GPU, with their names.
struct Overlap {
  using Launches = std::map<Serial, std::string>;
  Launches at_start;
  /// After griddepcontrol.wait.
  Launches after_wait;
};

struct Outcome {
  Serial serial = 0;
  /// Some block let the next grid start before it had waited for the previous one.
  bool triggered_early = false;
  /// Empty unless the launch failed.
  std::string fault;
};

Outcome run_grid(const Grid& grid, const Overlap& overlap);

// The rest is for the instructions, which run inside `run_grid`.

struct Block;
struct Thread;
using Waiters = std::vector<Thread*>;

struct PendingCopy {
  void* to;
  const void* from;
  int commits = 0;  ///< Since it was started.
};

struct PendingMma {
  GroupMma mma;
  /// How many commits came before it.
  std::uint64_t group;
};

struct Thread {
  Block* block = nullptr;
  int index = 0;
  Index3 coordinates{};
  Fiber* fiber = nullptr;
  /// Null unless it is waiting.
  const char* waits_for = nullptr;
  std::uint64_t wait_detail = 0;
  /// The votes and the voters at the barrier that it last waited at.
  std::pair<int, int> tally;
  /// It has passed griddepcontrol.wait, or a barrier after a thread that had.
  bool joined = false;
  bool has_fenced_mma = false;
  unsigned cluster_arrivals = 0;
  std::vector<PendingCopy> copies;
  std::vector<PendingMma> mmas;
  std::uint64_t mma_commits = 0;
  /// Granules of shared memory that it has written since its last proxy fence.
  std::vector<std::uint32_t> unfenced;
};

using Lanes = std::array<void*, kWarpSize>;

struct Warp {
  /// Lanes that are gathering for one instruction.
  struct Meeting {
    unsigned mask = 0;
    unsigned arrived = 0;
    bool needs_all = false;
    void (*action)(const Lanes&) = nullptr;
    Lanes lanes{};
  };
  unsigned live = 0;
  std::vector<Meeting> meetings;
};

struct Block {
  struct Barrier {
    int expected = 0;  ///< 0 for all live threads.
    int arrived = 0;
    int votes = 0;
    Waiters waiters;
  };
  struct MBarrier {
    unsigned arrivals = 0;
    unsigned pending = 0;
    std::int64_t bytes = 0;
    unsigned parity = 0;
    Waiters waiters;
  };

  unsigned rank = 0;
  Index3 coordinates{};
  int live = 0;
  bool joined = false;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::array<Barrier, 16> barriers;
  /// For each warpgroup, its threads that wait for a wgmma.
  std::array<Waiters, 8> mma_waiters;
  std::map<unsigned, MBarrier> mbarriers;
};

struct Cluster {
  const Grid* grid = nullptr;
  const Overlap* overlap = nullptr;
  Outcome outcome;
  Thread* running = nullptr;
  std::vector<Block> blocks;
  int live = 0;
  int arrived = 0;
  unsigned phase = 0;
  Waiters waiters;
  /// Copies in flight. The oldest lands when no thread can go on.
  std::deque<std::function<void()>> in_flight;
};

/// The cluster that is running. The device's lock guards it.
extern Cluster cluster;

inline Thread& this_thread() { return *cluster.running; }
inline Block& this_block() { return *cluster.running->block; }

template <class... Args>
[[noreturn]] void fault(fmt::format_string<Args...> format, Args&&... args) {
  trap(fmt::format(format, std::forward<Args>(args)...).c_str());
}

/// Stops the running thread until `wake`. A deadlock's report shows `what`, a format for `detail`.
void suspend(const char* what, std::uint64_t detail = 0);
/// The thread runs as soon as the running one stops, so that some threads get far ahead of others.
void wake(Thread& thread);
void wake_all(Waiters& waiters);
/// Lets the `count` threads that were woken last go before the running one.
void give_way(std::size_t count);

void require_capability(int capability, const char* instruction);

}  // namespace steppe::host_gpu
