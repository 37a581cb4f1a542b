// A stand-in for libcudart: devices whose memory is the host's, streams, events and graphs.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <map>
#include <string>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "streams.h"

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;
using Lock = std::unique_lock<std::mutex>;

std::atomic<uint64_t> cudarun_counts[COUNTERS];
int cudarun_dry;

// `after` is the number of the last collective that it is ordered after, and `capture` that of its
// graph.
struct CUstream_st {
  uint64_t after = 0, capture = 0;
  int priority = 0;
};
struct CUevent_st {
  uint64_t after = 0, capture = 0;
  Clock::time_point time;
};

namespace {
constexpr size_t MEMORY = 80ull << 30, MOST_POISONED = 32 << 20;
struct Job {
  Clock::time_point due;
  std::function<void()> run;
};
struct Block {
  size_t size;
  int device;
  std::string saved;
};  // a device of -1 is pinned host memory

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Job> jobs;
  uint64_t queued = 0, finished = 0, wanted = 0, captures = 0;
  pid_t worker = 0;
  Graph* graph = nullptr;
  std::map<char*, Block> blocks;
  size_t used[64] = {};
  CUstream_st defaults[64];
}& state = *new State;

thread_local int current;
thread_local cudaError_t last_error;

cudaError_t fail(cudaError_t error) { return last_error = error; }
CUstream_st& of(cudaStream_t stream) {
  return uintptr_t(stream) > 2 ? *stream : state.defaults[current];
}
bool captures(uint64_t capture) { return state.graph && capture == state.captures; }

// A collective that nobody waits for starts after a second, since another rank may need it.
void work() {
  Lock lock(state.mutex);
  for (;;) {
    state.changed.wait(lock, [] { return !state.jobs.empty(); });
    state.changed.wait_until(lock, state.jobs.front().due,
                             [] { return state.wanted > state.finished; });
    Job job = std::move(state.jobs.front());
    state.jobs.pop_front();
    lock.unlock(), job.run(), job.run = nullptr, lock.lock();
    state.finished++;
    state.changed.notify_all();
  }
}

void wait_for(uint64_t number) {
  Lock lock(state.mutex);
  if (number <= state.finished) return;
  state.wanted = std::max(state.wanted, number);
  state.changed.notify_all();
  state.changed.wait(lock, [&] { return number <= state.finished; });
}

cudaError_t synchronize(uint64_t after, bool captured) {
  if (captured) return fail(cudaErrorStreamCaptureUnsupported);
  cudarun_counts[SYNCS]++;
  return wait_for(after), cudaSuccess;
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  Lock lock(state.mutex);
  if (device >= 0 && state.used[device] + size > MEMORY) return fail(cudaErrorMemoryAllocation);
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (size <= MOST_POISONED && !cudarun_dry) memset(*pointer, 0xff, size);
  if (device >= 0) state.used[device] += size;
  state.blocks[(char*)*pointer] = {size, device};
  return cudaSuccess;
}

cudaError_t on_stream(cudaStream_t stream, std::function<void()> kernel) {
  cudarun_reach(stream), kernel();
  if (cudarun_capturing(stream)) record(kernel);
  return cudaSuccess;
}
}  // namespace

void record(std::function<void()> kernel) { state.graph->push_back(std::move(kernel)); }
void finish_collectives() { wait_for(state.queued); }

void defer(cudaStream_t stream, std::function<void()> collective) {
  if (cudarun_capturing(stream)) record([=] { defer(nullptr, collective), finish_collectives(); });
  Lock lock(state.mutex);
  if (state.worker != getpid()) state.worker = getpid(), std::thread(work).detach();
  state.jobs.push_back({Clock::now() + std::chrono::seconds(1), std::move(collective)});
  of(stream).after = ++state.queued;
  state.changed.notify_all();
}

#define API(name, ...) extern "C" cudaError_t name(__VA_ARGS__)
#define DOES(...)       \
  {                     \
    __VA_ARGS__;        \
    return cudaSuccess; \
  }

extern "C" void cudarun_reach(cudaStream_t stream) { wait_for(of(stream).after); }
extern "C" int cudarun_capturing(cudaStream_t stream) { return captures(of(stream).capture); }
extern "C" void cudarun_record(void (*kernel)()) { record(kernel); }

// An H100's roofline: 2.8 TB/s, 1250 TFLOP/s in FP8, 650 in 16 bits and 50 in float32, and 4
// microseconds a launch.
extern "C" void cudarun_count_launch(double bytes, double flops, int itemsize) {
  cudarun_counts[LAUNCHES]++, cudarun_counts[BYTES] += bytes, cudarun_counts[FLOPS] += flops;
  cudarun_counts[NANOSECONDS] +=
      4000 + std::max(bytes / 2800, flops / (itemsize > 2 ? 50e3 : itemsize == 1 ? 1250e3 : 650e3));
}

// Devices and errors

API(cudaGetDeviceCount, int* count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *all = getenv("CUDARUN_DEVICES");
  *count = visible ? *visible != 0 : all ? atoi(all) : 2;
  for (; visible && *visible; visible++) *count += *visible == ',';
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}
API(cudaSetDevice, int device) {
  int count;
  cudaGetDeviceCount(&count);
  return device < 0 || device >= count ? fail(cudaErrorInvalidDevice)
                                       : (current = device, cudaSuccess);
}
API(cudaGetDevice, int* device) DOES(*device = current)
API(cudaDriverGetVersion, int* version) DOES(*version = CUDART_VERSION)
API(cudaRuntimeGetVersion, int* version) DOES(*version = CUDART_VERSION)
API(cudaPeekAtLastError) { return last_error; }
API(cudaGetLastError) { return std::exchange(last_error, cudaSuccess); }
API(cudaDeviceCanAccessPeer, int* can, int, int) DOES(*can = 0)
API(cudaDeviceGetPCIBusId, char* id, int size, int device)
DOES(snprintf(id, size, "0000:%02x:00.0", device))
API(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) DOES(*least = 0, *greatest = -5)
API(cudaProfilerStart) DOES()
API(cudaProfilerStop) DOES()

API(cudaGetDeviceProperties, cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "cudarun stand-in for an H100");
  p->major = 9, p->totalGlobalMem = MEMORY, p->multiProcessorCount = 132, p->warpSize = 32,
  p->l2CacheSize = 50 << 20;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048,
  p->maxBlocksPerMultiProcessor = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->memoryBusWidth = 5120,
  p->pciBusID = p->uuid.bytes[0] = device;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448,
  p->sharedMemPerMultiprocessor = 233472;
  p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  return cudaSuccess;
}
API(cudaDeviceGetAttribute, int* value, cudaDeviceAttr attribute, int device) {
  auto of_driver = (int (*)(int*, int, int))dlsym(RTLD_DEFAULT, "cuDeviceGetAttribute");
  return cudaError_t(of_driver(value, attribute, device));
}
API(cudaGetDriverEntryPointByVersion, const char* name, void** function, unsigned,
    unsigned long long, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
extern "C" const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNotSupported)
    return "cudarun runs no CUDA C++ kernel: add this operator to its list";
  if (error == cudaErrorStreamCaptureUnsupported)
    return "operation not permitted when stream is capturing";
  if (error == cudaErrorStreamCaptureUnjoined) return "capturing stream has unjoined work";
  return error == cudaErrorInvalidDevice      ? "invalid device ordinal"
         : error == cudaErrorMemoryAllocation ? "out of memory"
                                              : "error";
}

// PyTorch's own kernels are never loaded.

extern "C" void** __cudaRegisterFatBinary(void*) { return (void**)&state; }
#define IGNORED(name) \
  extern "C" int name() { return 0; }
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
IGNORED(__cudaRegisterFunction)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaPushCallConfiguration)
IGNORED(__cudaPopCallConfiguration)
IGNORED(__cudaGetKernel)
extern "C" cudaError_t __cudaLaunchKernel() { return fail(cudaErrorNotSupported); }
API(cudaLaunchKernel, const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNotSupported);
}

// Memory

API(cudaMalloc, void** pointer, size_t size) { return allocate(pointer, size, current); }
API(cudaHostAlloc, void** pointer, size_t size, unsigned) { return allocate(pointer, size, -1); }
API(cudaMemGetInfo, size_t* free, size_t* total)
DOES(*total = MEMORY, *free = MEMORY - state.used[current])
API(cudaFreeHost, void* pointer) { return cudaFree(pointer); }
API(cudaFree, void* pointer) {
  if (!pointer) return cudaSuccess;
  finish_collectives();
  Lock lock(state.mutex);
  Block block = state.blocks.extract((char*)pointer).mapped();
  if (block.device >= 0) state.used[block.device] -= block.size;
  return munmap(pointer, block.size + 1), cudaSuccess;
}
API(cudaPointerGetAttributes, cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock(state.mutex);
  auto block = state.blocks.upper_bound((char*)pointer);
  *attributes = {};
  if (block != state.blocks.begin() && (--block, pointer < block->first + block->second.size))
    *attributes = {block->second.device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
                   std::max(block->second.device, 0), (void*)pointer, (void*)pointer};
  return cudaSuccess;
}
API(cudaMemcpyAsync, void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return on_stream(stream, [=] { memmove(to, from, size); });
}
API(cudaMemsetAsync, void* to, int value, size_t size, cudaStream_t stream) {
  return on_stream(stream, [=] { memset(to, value, size); });
}
API(cudaMemcpy, void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr), cudaStreamSynchronize(nullptr);
}

// Streams and events

API(cudaStreamCreateWithPriority, cudaStream_t* stream, unsigned, int priority)
DOES(*stream = new CUstream_st{0, 0, priority})
API(cudaStreamCreateWithFlags, cudaStream_t* stream, unsigned) DOES(*stream = new CUstream_st)
API(cudaStreamCreate, cudaStream_t* stream) DOES(*stream = new CUstream_st)
API(cudaStreamDestroy, cudaStream_t) DOES()
API(cudaStreamGetPriority, cudaStream_t stream, int* priority) DOES(*priority = of(stream).priority)
API(cudaStreamSynchronize, cudaStream_t stream) {
  return synchronize(of(stream).after, cudarun_capturing(stream));
}
API(cudaDeviceSynchronize) { return synchronize(state.queued, state.graph); }
API(cudaStreamQuery, cudaStream_t stream) {
  return of(stream).after <= state.finished ? cudaSuccess : cudaErrorNotReady;
}
API(cudaEventCreateWithFlags, cudaEvent_t* event, unsigned) DOES(*event = new CUevent_st)
API(cudaEventCreate, cudaEvent_t* event) DOES(*event = new CUevent_st)
API(cudaEventDestroy, cudaEvent_t event) DOES(delete event)
API(cudaEventRecord, cudaEvent_t event, cudaStream_t stream)
DOES(*event = {of(stream).after, of(stream).capture, Clock::now()})
API(cudaEventRecordWithFlags, cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
API(cudaEventQuery, cudaEvent_t event) {
  return event->after <= state.finished ? cudaSuccess : cudaErrorNotReady;
}
API(cudaEventSynchronize, cudaEvent_t event) {
  return synchronize(event->after, captures(event->capture));
}
API(cudaEventElapsedTime, float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (std::max(start->after, end->after) > state.finished) return fail(cudaErrorNotReady);
  return *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count(),
         cudaSuccess;
}
API(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned) {
  of(stream).after = std::max(of(stream).after, event->after);
  if (captures(event->capture)) of(stream).capture = event->capture;
  return cudaSuccess;
}

// Graphs. A capture runs what it records, for the shapes. Its end undoes that, in segments of up to
// MOST_POISONED.

API(cudaStreamBeginCapture, cudaStream_t stream, cudaStreamCaptureMode) {
  finish_collectives();
  for (auto& [start, block] : state.blocks)
    if (block.device >= 0 && block.size <= MOST_POISONED && !cudarun_dry)
      block.saved.assign(start, block.size);
  return state.graph = new Graph, of(stream).capture = ++state.captures, cudaSuccess;
}
API(cudaStreamEndCapture, cudaStream_t stream, cudaGraph_t* graph) {
  *graph = (cudaGraph_t)std::exchange(state.graph, nullptr);
  if (of(stream).after < state.queued && state.finished < state.queued)
    return fail(cudaErrorStreamCaptureUnjoined);
  finish_collectives();
  for (auto& [start, block] : state.blocks)
    if (block.device >= 0 && block.size <= MOST_POISONED && !cudarun_dry)
      memset(start, 0xff, block.size), std::exchange(block.saved, {}).copy(start, block.size);
  return cudaSuccess;
}
API(cudaStreamIsCapturing, cudaStream_t stream, cudaStreamCaptureStatus* status)
DOES(*status = cudaStreamCaptureStatus(cudarun_capturing(stream)))
API(cudaStreamGetCaptureInfo, cudaStream_t stream, cudaStreamCaptureStatus* status,
    unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
    size_t* dependencies) {
  if (id) *id = state.captures;
  if (graph) *graph = (cudaGraph_t)state.graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}
API(cudaThreadExchangeStreamCaptureMode, cudaStreamCaptureMode*) DOES()
API(cudaGraphGetNodes, cudaGraph_t graph, cudaGraphNode_t*, size_t* count)
DOES(*count = ((Graph*)graph)->size())
API(cudaGraphInstantiateWithFlags, cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long)
DOES(*ready = (cudaGraphExec_t) new Graph(*(Graph*)graph))
API(cudaGraphInstantiate, cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long)
DOES(*ready = (cudaGraphExec_t) new Graph(*(Graph*)graph))
API(cudaGraphDestroy, cudaGraph_t graph) DOES(delete (Graph*)graph)
API(cudaGraphExecDestroy, cudaGraphExec_t graph) DOES(delete (Graph*)graph)
API(cudaUserObjectCreate, cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) DOES()
API(cudaGraphRetainUserObject, cudaGraph_t, cudaUserObject_t, unsigned, unsigned) DOES()
API(cudaGraphLaunch, cudaGraphExec_t graph, cudaStream_t) {
  finish_collectives();
  for (auto& kernel : *(Graph*)graph) kernel();
  return cudaSuccess;
}
