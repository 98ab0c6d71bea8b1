// All that the binding needs of torch-npu, ACL and HCCL.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace ais::device {

bool Holds(const at::Tensor& tensor);

int64_t VectorCores(const at::Tensor& on);

// Calls `launch` in order with torch's other work on the current stream.
// `tensors` is all the memory that the kernel touches.
void Enqueue(const char* name, const std::vector<at::Tensor>& tensors,
             std::function<void(void* stream)> launch);

// Every member's window as bytes, by rank. All members call it together.
// The tensors must not be used once the communicator is destroyed.
std::vector<at::Tensor> Windows(const std::string& communicator, int64_t member, int64_t size);

}  // namespace ais::device
