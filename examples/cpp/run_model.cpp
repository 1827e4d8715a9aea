// Runs a model that has one float32 input on the numbers 0, 1, 2 and so on, and prints the start of its first output.
//
//   run_model MODEL EXTENT...      as in: run_model resnet18.onnx 1 3 224 224
#include <steppe/session.h>

#include <cstdio>
#include <numeric>

int main(int count, char** words) try {
  constexpr int kMostShown = 6;
  if (count < 2) throw std::runtime_error("give a model, and then the extents of its input");

  const steppe::Session session(steppe::Model::open(words[1]), {.precision = steppe::Precision::kTf32});

  std::vector<std::int64_t> shape;
  for (int i = 2; i < count; ++i) shape.push_back(std::stoll(words[i]));
  const steppe::Tensor input(steppe::DType::kFloat32, shape);
  std::iota(input.data_as<float>(), input.data_as<float>() + input.size(), 0.0F);

  const steppe::Tensor output = session.run({{session.info().inputs.at(0).name, input}}).at(0);
  if (output.dtype() != steppe::DType::kFloat32) throw std::runtime_error("the model's first output is not float32");
  std::printf("%s:", session.info().outputs[0].name.c_str());
  for (int i = 0; i < output.size() && i < kMostShown; ++i) std::printf(" %g", output.data_as<float>()[i]);
  std::printf("\n");
} catch (const std::exception& error) {  // A steppe::Error is one, and has a kind() too.
  std::fprintf(stderr, "run_model: %s\n", error.what());
  return 1;
}
