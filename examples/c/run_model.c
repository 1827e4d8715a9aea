// Runs a model that has one float32 input on the numbers 0, 1, 2 and so on, and prints the start of its first output.
//
//   run_model MODEL EXTENT...      as in: run_model resnet18.onnx 1 3 224 224
#include <stdio.h>
#include <stdlib.h>
#include <steppe/c_api.h>

enum { kMostAxes = 8, kMostShown = 6 };

static void give_up(const char* message) {
  fprintf(stderr, "run_model: %s\n", message);
  exit(1);
}

static size_t size_of(const SteppeTensor* tensor) {
  size_t size = 1;
  for (int axis = 0; axis < tensor->rank; ++axis) size *= (size_t)tensor->shape[axis];
  return size;
}

int main(int count, char** words) {
  if (count < 2 || count > 2 + kMostAxes) give_up("give a model, and then the extents of its input");

  const SteppeOption options[] = {{"device", "auto"}, {"precision", "tf32"}};
  SteppeSession* session = NULL;
  if (steppe_session_open(words[1], options, 2, &session) != STEPPE_OK) give_up(steppe_last_error());
  const SteppeTensor* declared = steppe_session_input(session, 0);
  if (declared == NULL) give_up("the model has no input");

  int64_t shape[kMostAxes];
  SteppeTensor input = {.name = declared->name, .shape = shape, .rank = count - 2, .type = STEPPE_FLOAT32};
  for (int axis = 0; axis < input.rank; ++axis) shape[axis] = strtoll(words[2 + axis], NULL, 10);
  float* values = calloc(size_of(&input), sizeof(float));
  if (values == NULL) give_up("there is no memory for such an input");
  for (size_t i = 0; i < size_of(&input); ++i) values[i] = (float)i;
  input.data = values;

  SteppeOutputs* outputs = NULL;
  if (steppe_session_run(session, &input, 1, NULL, 0, &outputs) != STEPPE_OK) give_up(steppe_last_error());
  const SteppeTensor* output = steppe_outputs_get(outputs, 0);
  if (output == NULL || output->type != STEPPE_FLOAT32) give_up("the model's first output is not float32");
  printf("%s:", output->name);
  for (size_t i = 0; i < size_of(output) && i < kMostShown; ++i) printf(" %g", ((const float*)output->data)[i]);
  printf("\n");

  steppe_outputs_release(outputs);
  steppe_session_release(session);
  free(values);
  return 0;
}
