// Prints the median microseconds of `Session::enqueue` on the host, of a run in a full stream, and of a blocking run.
// The tensors are bound on the GPU. See serving.py.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "steppe/device.h"
#include "steppe/session.h"
#include "steppe/tensor_files.h"

namespace {

/// Fewer than a stream may have in flight, so that no call waits.
constexpr int kBurst = 16;

template <class Call>
double microseconds(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times.at(times.size() / 2);
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace steppe;
  if (argc != 5) throw std::invalid_argument("usage: enqueue_cost MODEL INPUT PRECISION BURSTS");
  // cudaStreamPerThread, which needs no library to make it.
  void* const stream = reinterpret_cast<void*>(2);  // NOLINT(performance-no-int-to-ptr)
  const Session session(Model::open(argv[1]), {.device = Device::cuda(), .precision = parse_precision(argv[3])});
  const Tensor input = copy_to(read_tensors(argv[2]).at(0).tensor, session.device());
  const std::vector<NamedTensor> inputs{{session.info().inputs.at(0).name, input}};
  std::vector<OutputRequest> outputs;
  for (const Tensor& output : session.run(inputs))
    outputs.push_back({session.info().outputs[outputs.size()].name, {}, copy_to(output, session.device())});
  session.warm_up({}, inputs);

  std::vector<double> calls;
  std::vector<double> queued;
  std::vector<double> blocking;
  for (int burst = 0; burst < std::stoi(argv[4]); ++burst) {
    const double whole = microseconds([&] {
      RunHandle last;
      for (int i = 0; i < kBurst; ++i)
        calls.push_back(microseconds([&] { last = session.enqueue(inputs, outputs, stream).handle; }));
      last.wait();
    });
    queued.push_back(whole / kBurst);
    for (int i = 0; i < kBurst; ++i) blocking.push_back(microseconds([&] { session.run(inputs, outputs); }));
  }
  std::cout << median(calls) << ' ' << median(queued) << ' ' << median(blocking) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
