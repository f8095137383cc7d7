// The declarations of tflite-micro that the exported tracer uses.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstdio>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteIntArray {
  int size;
  int data[4];
};
struct TfLiteEvalTensor {
  struct {
    void* data;
  } data;
  size_t mock_size;
};
struct TfLiteNode {
  TfLiteIntArray* outputs;
};
struct TfLiteContext {
  TfLiteEvalTensor* (*GetEvalTensor)(const TfLiteContext*, int);
};
struct TFLMRegistration {
  TfLiteStatus (*invoke)(TfLiteContext*, TfLiteNode*);
};

#ifndef TF_LITE_STRIP_ERROR_STRINGS
inline void MicroPrintf(const char* format, const char* text) {
  std::printf(format, text);
  std::printf("\r\n");
}
#endif

namespace tflite {
enum BuiltinOperator : int {};
using TfLiteBridgeBuiltinParseFunction = void (*)();
struct NodeAndRegistration {
  TfLiteNode node;
  const TFLMRegistration* registration;
};
struct MicroOpResolver {
  virtual const TFLMRegistration* FindOp(BuiltinOperator op) const = 0;
  virtual const TFLMRegistration* FindOp(const char* op) const = 0;
  virtual TfLiteBridgeBuiltinParseFunction GetOpDataParser(BuiltinOperator op) const = 0;
  virtual ~MicroOpResolver() {}
};
inline uint32_t GetCurrentTimeTicks() { return 0; }
inline uint32_t ticks_per_second() { return 0; }
inline TfLiteStatus TfLiteEvalTensorByteLength(const TfLiteEvalTensor* tensor, size_t* size) {
  *size = tensor->mock_size;
  return kTfLiteOk;
}
}  // namespace tflite
