// A stand-in for libnccl. Ranks on one machine pass their messages through files.
#define __CUDA_FP16_H__  // these need headers that some releases of torch do not install
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "streams.h"

using std::string, std::to_string;

struct ncclComm {
  string name;
  int rank, size, splits = 0;
  std::vector<int> pids;
  std::map<string, uint64_t> numbers;                   // of the next message, for each channel
  std::vector<std::pair<string, const void*>> factors;  // a copy of a host scalar, or a device's
  std::atomic<bool> aborted = false;
  std::shared_ptr<int> in_use =
      std::make_shared<int>();  // each collective holds it, in a graph too
};

namespace {
struct Aborted {};
struct Pending {
  bool sends;
  cudaStream_t stream;
  std::function<void()> run;
};
thread_local int depth;
thread_local std::vector<Pending> group;

[[noreturn]] void die(ncclComm* c, const string& why) {
  fprintf(stderr, "cudarun: NCCL would hang or corrupt data on rank %d of %d: %s\n", c->rank,
          c->size, why.c_str());
  _exit(70);
}

string next_file(ncclComm* c, char channel, int from, int to, const char* end) {
  string key = channel + to_string(from) + "-" + to_string(to);
  return c->name + "." + key + "." + to_string(c->numbers[key + end]++);
}

void put(ncclComm* c, char channel, int to, const string& what, const void* data, size_t size) {
  string file = next_file(c, channel, c->rank, to, "out");
  std::ofstream(file + "~", std::ios::binary)
      .write(what.c_str(), what.size() + 1)
      .write((const char*)data, cudarun_dry && size > LARGE ? 0 : size);
  rename((file + "~").c_str(), file.c_str());
}

bool has_ended(int pid) {
  string word;
  std::ifstream status("/proc/" + to_string(pid) + "/stat");
  return !std::getline(status, word) || word[word.rfind(')') + 2] == 'Z';
}

void get(ncclComm* c, char channel, int from, const string& what, void* data, size_t size) {
  string file = next_file(c, channel, from, c->rank, "in"), theirs;
  static const int patience = getenv("CUDARUN_TIMEOUT") ? atoi(getenv("CUDARUN_TIMEOUT")) : 600;
  for (time_t start = time(nullptr), polls = 1; access(file.c_str(), F_OK);
       usleep(std::min<time_t>(20 * polls++, 2000))) {
    if (c->aborted) throw Aborted();
    if (polls % 256 == 0 && c->pids.size() && has_ended(c->pids[from]) &&
        access(file.c_str(), F_OK))
      die(c, "rank " + to_string(from) + " ended without joining " + what);
    if (time(nullptr) - start > patience)
      die(c, "rank " + to_string(from) + " never joined " + what);
  }
  std::ifstream in(file, std::ios::binary);
  std::getline(in, theirs, '\0');
  in.read((char*)data, size);
  unlink(file.c_str());
  if (theirs != what)
    die(c, "it runs " + what + ", and rank " + to_string(from) + " runs " + theirs);
}

struct Span {
  const void* data;
  size_t size;
};

// Every pair of ranks meets in every collective, even where no data passes between them.
void exchange(ncclComm* c, const string& what, std::function<Span(int)> to,
              std::function<Span(int)> from) {
  for (int peer = 0; peer < c->size; peer++)
    if (peer != c->rank) put(c, 'c', peer, what, to(peer).data, to(peer).size);
  Span own = from(c->rank);
  if (own.size && !(cudarun_dry && own.size > LARGE))
    memmove((void*)own.data, to(c->rank).data, own.size);
  for (int peer = 0; peer < c->size; peer++)
    if (peer != c->rank) get(c, 'c', peer, what, (void*)from(peer).data, from(peer).size);
}

struct Bfloat16 {
  uint16_t bits;
  operator float() const {
    uint32_t wide = bits << 16;
    float x;
    memcpy(&x, &wide, 4);
    return x;
  }
  Bfloat16(float x) {
    uint32_t wide;
    memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};

// Like NCCL, it rounds to the dtype after each rank's part.
template <class T>
void fold(ncclComm* c, T* out, const T* parts, size_t count, int op) {
  constexpr bool whole = std::is_integral_v<T>;
  T factor = T(op == ncclAvg && !whole ? 1.0 / c->size : 1);
  if (op >= ncclNumOps) {
    auto& [copy, on_device] = c->factors[op - ncclNumOps];
    factor = *(const T*)(on_device ? on_device : copy.data());
  }
  for (size_t i = 0; i < count; i++) {
    T total = T(parts[i] * factor);
    for (int rank = 1; rank < c->size; rank++) {
      T x = T(parts[rank * count + i] * factor);
      total = op == ncclProd  ? T(total * x)
              : op == ncclMax ? (x > total || total != total ? x : total)
              : op == ncclMin ? (x < total || total != total ? x : total)
                              : T(total + x);
    }
    out[i] = op == ncclAvg && whole ? T(total / c->size) : total;
  }
}

size_t bytes(size_t count, int type) { return count * "\1\1\4\4\10\10\2\4\10\2\1\1"[type]; }

void reduce(ncclComm* c, const string& what, const void* in, size_t stride, void* out, size_t count,
            int type, int op) {
  size_t size = bytes(count, type);
  std::unique_ptr<char[]> parts(new char[size * c->size]);
  exchange(
      c, what, [&](int to) { return Span{(char*)in + to * stride, size}; },
      [&](int from) { return Span{&parts[from * size], size}; });
  if (!out || (cudarun_dry && size > LARGE)) return;
#define FOLD(code, T) \
  if (type == code) return fold<T>(c, (T*)out, (T*)parts.get(), count, op);
  FOLD(ncclInt8, int8_t)
  FOLD(ncclUint8, uint8_t)
  FOLD(ncclInt32, int32_t)
  FOLD(ncclUint32, uint32_t)
  FOLD(ncclInt64, int64_t)
  FOLD(ncclUint64, uint64_t)
  FOLD(ncclFloat16, _Float16)
  FOLD(ncclFloat32, float)
  FOLD(ncclFloat64, double)
  FOLD(ncclBfloat16, Bfloat16)
  die(c, "cudarun does not reduce this dtype");
}

string call(const char* name, size_t count, int type, int detail = 0) {
  return name + ("(" + to_string(count) + " of dtype " + to_string(type) + ", " +
                 to_string(std::min(detail, 1 << 20)) + ")");
}

ncclResult_t submit(ncclComm* c, cudaStream_t stream, double sent, std::function<void()> run,
                    bool sends = false) {
  cudarun_counts[SENT] += sent;
  ncclGroupStart();
  group.push_back({sends, stream, [=, held = c->in_use] {
                     try {
                       run();
                     } catch (Aborted) {
                     }
                   }});
  return ncclGroupEnd();
}

double others(ncclComm* c) { return c->size - 1; }

ncclComm* join(const string& name, int rank, int size) {
  auto* c = new ncclComm{name, rank, size};
  std::vector<int> pids(size, getpid());
  exchange(
      c, "init", [&](int) { return Span{&pids[rank], 4}; },
      [&](int from) { return Span{&pids[from], 4}; });
  c->pids = pids;
  return c;
}
}  // namespace

#define API(name, ...) extern "C" ncclResult_t name(__VA_ARGS__)
#define DOES(...)       \
  {                     \
    __VA_ARGS__;        \
    return ncclSuccess; \
  }

API(ncclGetUniqueId, ncclUniqueId* id) {
  std::random_device random;
  mkdir("/tmp/cudarun", 0700);
  return snprintf(id->internal, sizeof id->internal, "/tmp/cudarun/%08x%08x", random(), random()),
         ncclSuccess;
}
API(ncclCommInitRank, ncclComm_t* c, int size, ncclUniqueId id, int rank)
DOES(*c = join(id.internal, rank, size))
API(ncclCommInitRankConfig, ncclComm_t* c, int size, ncclUniqueId id, int rank, ncclConfig_t*)
DOES(*c = join(id.internal, rank, size))
API(ncclCommSplit, ncclComm_t c, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  std::vector<std::array<int, 3>> all(c->size, {color, key, c->rank});
  finish_collectives();
  exchange(
      c, "split", [&](int) { return Span{&all[c->rank], 12}; },
      [&](int from) { return Span{&all[from], 12}; });
  auto own = all[c->rank];
  int rank = std::count_if(all.begin(), all.end(),
                           [&](auto& each) { return each[0] == color && each < own; });
  int size = std::count_if(all.begin(), all.end(), [&](auto& each) { return each[0] == color; });
  string name = c->name + "s" + to_string(c->splits++) + "c" + to_string(color);
  return *made = color == NCCL_SPLIT_NOCOLOR ? nullptr : join(name, rank, size), ncclSuccess;
}
API(ncclCommFinalize, ncclComm_t) DOES(finish_collectives())
API(ncclCommDestroy, ncclComm_t c) {
  finish_collectives();
  if (c->in_use.use_count() > 1)
    die(c, "it is destroyed while a CUDA graph holds one of its collectives");
  return ncclSuccess;
}
API(ncclCommAbort, ncclComm_t c) DOES(c->aborted = true)
API(ncclCommGetAsyncError, ncclComm_t, ncclResult_t* error) DOES(*error = ncclSuccess)
API(ncclCommCount, const ncclComm_t c, int* size) DOES(*size = c->size)
API(ncclCommUserRank, const ncclComm_t c, int* rank) DOES(*rank = c->rank)
API(ncclCommRegister, const ncclComm_t, void* buffer, size_t, void** handle) DOES(*handle = buffer)
API(ncclCommDeregister, const ncclComm_t, void*) DOES()
API(ncclCommInitAll, ncclComm_t*, int, const int*) { return ncclInvalidUsage; }
API(ncclCommInitRankScalable, ncclComm_t*, int, int, int, ncclUniqueId*, ncclConfig_t*) {
  return ncclInvalidUsage;
}
API(ncclRedOpDestroy, ncclRedOp_t, ncclComm_t) DOES()
API(ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t type,
    ncclScalarResidence_t where, ncclComm_t c) {
  finish_collectives();
  *op = ncclRedOp_t(ncclNumOps + c->factors.size());
  return c->factors.emplace_back(string((char*)scalar, bytes(1, type)),
                                 where == ncclScalarDevice ? scalar : nullptr),
         ncclSuccess;
}

API(ncclGroupStart) DOES(depth++)
API(ncclGroupEnd) {
  if (--depth || group.empty()) return ncclSuccess;
  cudarun_counts[COLLECTIVES]++;
  std::stable_partition(group.begin(), group.end(), [](auto& each) { return each.sends; });
  for (auto& each : std::exchange(group, {})) defer(each.stream, each.run);
  return ncclSuccess;
}

// What a rank sends is counted as in a ring.

API(ncclAllReduce, const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
    ncclComm_t c, cudaStream_t stream) {
  return submit(c, stream, 2 * others(c) / c->size * bytes(count, type), [=] {
    reduce(c, call("all_reduce", count, type, op), in, 0, out, count, type, op);
  });
}
API(ncclReduce, const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
    int root, ncclComm_t c, cudaStream_t stream) {
  return submit(c, stream, others(c) / c->size * bytes(count, type), [=] {
    reduce(c, call("reduce", count, type, root), in, 0, root == c->rank ? out : nullptr, count,
           type, op);
  });
}
API(ncclReduceScatter, const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
    ncclComm_t c, cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(c, stream, others(c) * size, [=] {
    reduce(c, call("reduce_scatter", count, type, op), in, size, out, count, type, op);
  });
}
API(ncclAllGather, const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t c,
    cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(c, stream, others(c) * size, [=] {
    exchange(
        c, call("all_gather", count, type), [&](int) { return Span{in, size}; },
        [&](int from) { return Span{(char*)out + from * size, size}; });
  });
}
API(ncclBroadcast, const void* in, void* out, size_t count, ncclDataType_t type, int root,
    ncclComm_t c, cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(c, stream, others(c) / c->size * size, [=] {
    exchange(
        c, call("broadcast", count, type, root),
        [&](int) { return Span{in, size * (root == c->rank)}; },
        [&](int from) { return Span{out, size * (from == root)}; });
  });
}
API(ncclBcast, void* data, size_t count, ncclDataType_t type, int root, ncclComm_t c,
    cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, c, stream);
}

API(ncclSend, const void* in, size_t count, ncclDataType_t type, int to, ncclComm_t c,
    cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(
      c, stream, size * (to != c->rank),
      [=] { put(c, 'p', to, "a transfer of " + to_string(size) + " bytes", in, size); }, true);
}
API(ncclRecv, void* out, size_t count, ncclDataType_t type, int from, ncclComm_t c,
    cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(c, stream, 0, [=] {
    get(c, 'p', from, "a transfer of " + to_string(size) + " bytes", out, size);
  });
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
API(ncclAlltoAll, const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t c,
    cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(c, stream, others(c) * size, [=] {
    exchange(
        c, call("all_to_all", count, type),
        [&](int to) { return Span{(char*)in + to * size, size}; },
        [&](int from) { return Span{(char*)out + from * size, size}; });
  });
}
API(ncclGather, const void* in, void* out, size_t count, ncclDataType_t type, int root,
    ncclComm_t c, cudaStream_t stream) {
  size_t size = bytes(count, type);
  return submit(c, stream, size * (root != c->rank), [=] {
    exchange(
        c, call("gather", count, type, root), [&](int to) { return Span{in, size * (to == root)}; },
        [&](int from) { return Span{(char*)out + from * size, size * (root == c->rank)}; });
  });
}
#endif
