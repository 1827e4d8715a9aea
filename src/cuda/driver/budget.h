#pragma once

#include <atomic>
#include <cstddef>

namespace steppe::cuda {

/// The GPU memory that one session may hold, over all its plans and execution contexts.
class Budget {
 public:
  /// A `limit` of 0 is none.
  explicit Budget(std::size_t limit) : limit_(limit) {}

  /// One owner's part, which goes back when the owner ends.
  class Share {
   public:
    explicit Share(Budget& budget) : budget_(budget) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { shrink_to(0); }

    bool try_to_grow_to(std::size_t bytes);
    /// The same, but fails. `purpose` names the memory, as "weights" does.
    void grow_to(std::size_t bytes, const char* purpose);
    void shrink_to(std::size_t bytes);

   private:
    Budget& budget_;
    std::size_t bytes_ = 0;
  };

 private:
  const std::size_t limit_;
  std::atomic<std::size_t> used_ = 0;
};

}  // namespace steppe::cuda
