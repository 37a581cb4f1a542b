// gloo sends from the host's memory. Most of its collectives copy a CUDA tensor there first, but
// some hand over the device's pointer, which ends the process on a card.
#include <dlfcn.h>

#include <stdexcept>

#include "streams.h"

// gloo::Context::createUnboundBuffer(void*, size_t), through which every message goes.
#define CREATE_BUFFER "_ZN4gloo7Context19createUnboundBufferEPvm"

void* create_buffer(void* result, void* context, void* pointer, size_t size) asm(CREATE_BUFFER);

void* create_buffer(void* result, void* context, void* pointer, size_t size) {
  static auto gloos = (decltype(&create_buffer))dlsym(
      dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD), CREATE_BUFFER);
  cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, pointer);
  if (size && attributes.type == cudaMemoryTypeDevice)
    throw std::runtime_error("cudarun: gloo was given a device pointer, which it cannot read");
  return gloos(result, context, pointer, size);
}
