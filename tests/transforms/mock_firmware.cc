// Runs the tracer around mock kernels, which copy recorded results into one shared buffer.
// Usage: mock_firmware DETAIL FAILING_OP
#include <cstdlib>
#include <cstring>

#include "net_trace.h"
#include "recorded.h"  // kRecorded: the input, then each op's output

namespace {
const int kOpCount = sizeof kRecorded / sizeof kRecorded[0] - 1;
uint32_t clock_ticks = 0xffffff00u;  // wraps during the inference
char arena[1024];
TfLiteEvalTensor tensors[64];
TfLiteIntArray outputs[kOpCount + 1];
tflite::NodeAndRegistration nodes[kOpCount + 1];  // the last is an op of a subgraph
int op_index, failing_op;

void LoadTensor(const Recorded& recorded) {
  std::memcpy(arena, recorded.bytes, recorded.size);
  tensors[recorded.index] = {{arena}, recorded.size};
}

TfLiteStatus InvokeKernel(TfLiteContext* context, TfLiteNode* node) {
  tflite::NodeAndRegistration& nested = nodes[kOpCount];
  if (node == &nested.node) return clock_ticks += 7, kTfLiteOk;
  if (op_index == 1) nested.registration->invoke(context, &nested.node);
  clock_ticks += 100u * static_cast<uint32_t>(op_index + 1);
  LoadTensor(kRecorded[op_index + 1]);
  return op_index == failing_op ? kTfLiteError : kTfLiteOk;
}

void PrintSlowly(const char* line) {
  clock_ticks += 100000;
  std::puts(line);
}

struct Resolver : tflite::MicroOpResolver {
  TFLMRegistration kernels[2] = {{InvokeKernel}, {InvokeKernel}};
  const TFLMRegistration* FindOp(tflite::BuiltinOperator op) const override { return kernels + op; }
  const TFLMRegistration* FindOp(const char*) const override { return nullptr; }
  tflite::TfLiteBridgeBuiltinParseFunction GetOpDataParser(tflite::BuiltinOperator) const override {
    return nullptr;
  }
};
}  // namespace

int main(int, char** arguments) {
  Resolver resolver;
  net_tracer tracer(resolver, net_tracer::kOff, PrintSlowly);
  if (tracer.FindOp("unregistered") != nullptr) return 1;
  tracer.SetTimer([] { return clock_ticks; }, 1000);
  for (int i = 0; i <= kOpCount; ++i) {
    outputs[i] = {1, {kRecorded[i % kOpCount + 1].index}};
    nodes[i] = {{&outputs[i]}, tracer.FindOp(static_cast<tflite::BuiltinOperator>(i % 2))};
  }
  TfLiteContext context = {[](const TfLiteContext*, int index) { return &tensors[index]; }};
  failing_op = std::atoi(arguments[2]);
  for (int run = 0; run < 2; ++run) {  // the first is not traced
    LoadTensor(kRecorded[0]);
    for (op_index = 0; op_index < kOpCount; ++op_index) {
      if (nodes[op_index].registration->invoke(&context, &nodes[op_index].node) != kTfLiteOk) break;
    }
    tracer.SetDetail(static_cast<net_tracer::Detail>(std::atoi(arguments[1])));
  }
}
