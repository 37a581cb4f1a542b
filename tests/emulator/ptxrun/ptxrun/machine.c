/* A stand-in libcuda.so.1: enough of the driver API for Triton's launcher, over host memory.
   Blocks run one at a time, in shuffled order. Each thread runs as far as it can on its own. */
#include "machine.h"
#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Who last wrote and read two bytes: block + 1, barriers passed, thread. */
typedef struct {
  u32 block, barriers : 21, tid : 11;
} Visit;
typedef struct {
  Visit writer, reader;
} Shadow;
typedef struct {
  u64 low, high;
  Shadow* shadow;
} Region;
enum { SEVERAL_THREADS = 2047, MOST_REGIONS = 64, MOST_SHADOWED = 1 << 27, LOCAL_BYTES = 4096 };
int allow_global_races;
#define SEVERAL_BLOCKS 0xffffffffu

u64 counts[4]; /* launches, blocks, bytes loaded, bytes stored */
int launches_only;
Kernel* next_kernel;

static Region regions[MOST_REGIONS];
static int region_count, acquired;
static u32 block_number, barriers, shared_size;
static u8 shared_memory[256 << 10];
static char local_memory[1024][LOCAL_BYTES], message[1024];
static jmp_buf escape;
static u64 seed = 1;

static u32 below(u32 bound) {
  seed = seed * 6364136223846793005u + 1442695040888963407u;
  return (seed >> 32) % bound;
}

static void shuffled(u32* order, u32 count) {
  for (u32 i = 0; i < count; i++) {
    u32 j = below(i + 1);
    order[i] = order[j];
    order[j] = i;
  }
}

void fault(Thread* t, const char* where, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int used = vsnprintf(message, 700, format, arguments);
  snprintf(message + (used < 700 ? used : 699), 300, " (%s, block %u,%u,%u, thread %u)", where,
           t->block[0], t->block[1], t->block[2], t->tid);
  longjmp(escape, 1);
}

/* Each value is aligned to its size. */
void device_print(const char* format, const char* values) {
  for (size_t used = 0, length; *format; format += length) {
    length = *format == '%' ? strcspn(format, "diuxfps") + 1 : strcspn(format, "%");
    char *piece = strndup(format, length), kind = *format == '%' ? format[length - 1] : 0;
    size_t size = !kind ? 0 : strchr("fps", kind) || strchr(piece, 'l') ? 8 : 4;
    Reg value = {0};
    if (size) used += -used % size, memcpy(&value, values + used, size), used += size;
    kind == 'f' ? printf(piece, value.f64) : printf(piece, value.u64);
    free(piece);
  }
  fflush(stdout);
}

void add_region(u64 low, u64 high) {
  if (region_count == MOST_REGIONS) abort();
  Region* region = &regions[region_count++];
  *region = (Region){low, high, NULL};
  if (high - low <= MOST_SHADOWED && !allow_global_races)
    region->shadow = mmap(NULL, ((high - low) / 2 + 1) * sizeof(Shadow), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void clear_regions(void) {
  for (Region* r = regions; r < regions + region_count; r++)
    if (r->shadow) munmap(r->shadow, ((r->high - r->low) / 2 + 1) * sizeof(Shadow));
  region_count = 0;
}

/* An atomic is taken to order its block after all earlier ones. */
static int unordered(Visit v, Thread* t) {
  if (!v.block) return 0;
  if (v.block != block_number) return !acquired;
  return v.barriers == barriers && v.tid != t->tid;
}

static void check_race(Thread* t, Shadow* s, int access, const char* where) {
  Visit now = {block_number, barriers, t->tid};
  if (unordered(s->writer, t))
    fault(t, where, "race: another thread writes what this one %s",
          access == LOAD ? "reads" : "writes");
  if (access == STORE) {
    if (unordered(s->reader, t)) fault(t, where, "race: another thread reads what this one writes");
    s->writer = now;
    return;
  }
  if (s->reader.block && s->reader.block != block_number)
    now.block = SEVERAL_BLOCKS;
  else if (unordered(s->reader, t))
    now.tid = SEVERAL_THREADS;
  s->reader = now;
}

void* global(Thread* t, u64 address, int size, int access, const char* where) {
  if (address % size) fault(t, where, "misaligned address: %d bytes at %#lx", size, address);
  counts[2] += access != STORE ? size : 0;
  counts[3] += access != LOAD ? size : 0;
  acquired |= access == ATOMIC;
  for (Region* r = regions; r < regions + region_count; r++) {
    if (address < r->low || address + size > r->high) continue;
    if (r->shadow && access != ATOMIC)
      for (int i = 0; i < size / 2; i++)
        check_race(t, r->shadow + (address - r->low) / 2 + i, access, where);
    return (void*)address;
  }
  if (region_count)
    fault(t, where, "illegal memory access: %d bytes outside every tensor argument", size);
  return (void*)address;
}

void* shared(Thread* t, u64 address, int size, const char* where) {
  if (address % size || address + size > shared_size)
    fault(t, where, "illegal shared memory access");
  return shared_memory + address;
}

/* Who last wrote and read a byte of shared memory. A phase is one block between two barriers. */
typedef struct {
  u64 phase;
  u32 steps;
  u16 tid;
  u8 other_lanes, other_warps;
} Touch;
static struct {
  Touch writer, reader;
} touches[sizeof shared_memory];
static u64 phase;
int allow_shared_races;

/* Within a warp, a warp-wide instruction orders what comes before it. */
static int concurrent(Touch v, Thread* t) {
  if (v.phase != phase || allow_shared_races) return 0;
  if (v.other_warps || v.tid / 32 != t->warp) return 1;
  return v.steps == t->steps && (v.other_lanes || v.tid != t->tid);
}

void* load_shared(Thread* t, u64 address, int size, const char* where) {
  void* bytes = shared(t, address, size, where);
  for (u64 a = address; a < address + size; a++) {
    if (concurrent(touches[a].writer, t))
      fault(t, where, "race in shared memory: another thread writes what this one reads");
    Touch last = touches[a].reader;
    int other_warps = last.phase == phase && (last.other_warps || last.tid / 32 != t->warp);
    touches[a].reader = (Touch){phase, t->steps, t->tid, concurrent(last, t), other_warps};
  }
  return bytes;
}

/* Threads may store the same value to one place, as Triton's reductions do. */
void store_shared(Thread* t, u64 address, int size, const void* value, const char* where) {
  int changes = memcmp(shared(t, address, size, where), value, size);
  for (u64 a = address; a < address + size; a++) {
    if (changes && concurrent(touches[a].writer, t))
      fault(t, where, "race in shared memory: threads store different values to one place");
    if (changes && concurrent(touches[a].reader, t))
      fault(t, where, "race in shared memory: another thread reads what this one writes");
    touches[a].writer = (Touch){phase, t->steps, t->tid};
  }
  memcpy(shared_memory + address, value, size);
}

static void run_warp(Kernel* kernel, Thread* lanes, u32* offers) {
  for (;;) {
    u32 flip = below(32), waiting = 0;
    for (u32 i = 0; i < 32; i++) {
      Thread* t = &lanes[i ^ flip];
      if (t->state == READY) t->state = kernel->step(t);
      waiting |= (u32)(t->state == AT_WARP) << t->lane;
    }
    if (!waiting) return;
    Thread* first = &lanes[__builtin_ctz(waiting)];
    for (u32 i = 0, members = first->members, resume = first->resume; i < 32; i++) {
      if (!(members >> i & 1) || lanes[i].state == DONE) continue;
      if (lanes[i].state != AT_WARP || lanes[i].resume != (int)resume)
        fault(&lanes[i], "?", "deadlock: a warp-wide instruction that not all its lanes reach");
      offers[i] = lanes[i].offer;
      lanes[i].state = READY, lanes[i].steps++;
    }
  }
}

static void run_block(Kernel* kernel, Thread* threads, u32 warps, u32 (*offers)[32]) {
  for (barriers = 0;; barriers++) {
    u32 order[32], waiting = 0;
    phase++;
    shuffled(order, warps);
    for (u32 i = 0; i < warps; i++) run_warp(kernel, threads + 32 * order[i], offers[order[i]]);
    for (Thread* t = threads; t < threads + 32 * warps; t++)
      if (t->state == AT_BARRIER) t->state = READY, waiting++;
    if (!waiting) return;
  }
}

typedef struct {
  u32 grid[3], block[3], shared_size;
} LaunchConfig;

int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** parameters, void** extra) {
  const u32 *grid = config->grid, size = config->block[0];
  counts[0]++;
  if (grid[0] >> 31 || grid[1] > 65535 || grid[2] > 65535)
    return strcpy(message, "invalid grid size"), 1;
  if (launches_only) return 0;
  u32 blocks = grid[0] * grid[1] * grid[2], offers[32][32], *order = calloc(blocks, sizeof(u32));
  size_t file_size = sizeof(Reg) * kernel->registers * size;
  Reg* registers = malloc(file_size);
  Thread* threads = malloc(size * sizeof(Thread));
  shuffled(order, blocks);
  memset(registers, 0xff, file_size);
  shared_size = config->shared_size;
  int failed = setjmp(escape);
  for (u32 i = 0; !failed && i < blocks; i++) {
    u32 b = order[i];
    block_number = b + 1, acquired = 0, counts[1]++;
    memset(shared_memory, 0xff, shared_size);
    for (u32 tid = 0; tid < size; tid++)
      threads[tid] = (Thread){registers + tid * kernel->registers,
                              0,
                              READY,
                              tid,
                              tid % 32,
                              tid / 32,
                              size,
                              {b % grid[0], b / grid[0] % grid[1], b / grid[0] / grid[1]},
                              {grid[0], grid[1], grid[2]},
                              0,
                              0,
                              offers[tid / 32],
                              parameters,
                              0,
                              local_memory[tid]};
    run_block(kernel, threads, size / 32, offers);
  }
  free(order), free(registers), free(threads);
  return failed ? 719 : 0;
}

int cuGetErrorString(int error, const char** text) { return *text = message, 0; }
int cuModuleLoadData(void** module, const void* image) { return *module = next_kernel, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return *function = module, 0;
}
int cuCtxGetCurrent(void** context) { return *context = counts, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuStreamIsCapturing(void* stream, int* status) { return *status = 0, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, 0;
}
int cuDeviceGet(int* device, int ordinal) { return *device = 0, 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuPointerGetAttribute(u64* data, int attribute, u64 pointer) { return *data = pointer, 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) {
  return *value = attribute ? 0 : 1024, 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  static const int h100[128] = {[10] = 32,  [12] = 65536,   [13] = 1980000,
                                [16] = 132, [36] = 2619000, [37] = 5120,
                                [75] = 9,   [81] = 233472,  [97] = 232448};
  return *value = attribute < 128 ? h100[attribute] : 0, 0;
}

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)

/* Arithmetic that C has no operator for. */

u32 shuffle_source(char mode, u32 lane, u32 b, u32 c) {
  s32 segment = c >> 8 & 31, low = lane & segment, limit = low | (c & 31 & ~segment);
  b &= 31;
  s32 source = mode == 'u'   ? lane - b
               : mode == 'd' ? lane + b
               : mode == 'b' ? lane ^ b
                             : low | (b & ~segment);
  return (mode == 'u' ? source >= limit : source <= limit) ? source : lane;
}

u32 permute(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    u32 choice = selector >> 4 * i & 15, byte = ((u64)b << 32 | a) >> 8 * (choice & 7) & 255;
    result |= (choice & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

u32 lookup3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

u64 bit_field(u64 a, u32 start, u32 length, int bits, int is_signed) {
  start &= 255, length &= 255;
  u32 top = start + length - 1 < (u32)bits ? start + length - 1 : bits - 1;
  u64 sign = is_signed && length && (a >> top & 1), result = 0;
  for (u32 i = 0; i < (u32)bits; i++)
    result |= (i < length && start + i < (u32)bits ? a >> (start + i) & 1 : sign) << i;
  return result;
}

u64 bit_insert(u64 a, u64 b, u32 start, u32 length, int bits) {
  for (u32 i = 0; i < (length & 255) && (start & 255) + i < (u32)bits; i++)
    b = (b & ~((u64)1 << (start + i))) | (a >> i & 1) << (start + i);
  return b;
}

u64 bit_reverse(u64 a, int bits) {
  u64 result = 0;
  for (int i = 0; i < bits; i++) result |= (a >> i & 1) << (bits - 1 - i);
  return result;
}

f64 from_bf16(u16 bits) { return (Reg){.u32 = (u32)bits << 16}.f32; }
f64 from_f16(u16 bits) {
  _Float16 x;
  memcpy(&x, &bits, 2);
  return x;
}
u16 to_f16(f64 value) {
  _Float16 x = value;
  u16 bits;
  memcpy(&bits, &x, 2);
  return isnan(value) ? 0x7fff : bits;
}

u16 to_bf16(f64 value) {
  u32 bits = (Reg){.f32 = value}.u32;
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* e4m3 or e5m2, to the nearest even. What is too large becomes the largest finite number. */
u8 to_fp8(f64 value, int mantissa_bits) {
  if (isnan(value)) return 0x7f;
  int lowest = mantissa_bits == 3 ? -6 : -14;
  f64 size = fmin(fabs(value), mantissa_bits == 3 ? 448 : 57344);
  int exponent = size < ldexp(1, lowest) ? lowest : ilogb(size);
  int steps = rint(ldexp(size, mantissa_bits - exponent));
  return (signbit(value) ? 0x80 : 0) | (((exponent - lowest) << mantissa_bits) + steps);
}

f64 flush(f64 x) { return fabs(x) < 0x1p-126 ? copysign(0, x) : x; }
f64 coarse(f64 x) {
  return isnan(x) ? x : (Reg){.u32 = ((Reg){.f32 = x}.u32 + 0x1000) & ~0x1fffu}.f32;
}

/* An approximate instruction: a result that is not exact moves by up to one place, always alike. */
static int nudge(f32 x) { return (int)(((Reg){.f32 = x}.u32 * 2654435761u >> 16) % 3) - 1; }

f64 rough(f64 exact) {
  f32 x = exact;
  if (!isnormal(x) || !((Reg){.f32 = x}.u32 & 0xfff)) return exact;
  return (Reg){.u32 = (Reg){.f32 = x}.u32 + nudge(x)}.f32;
}

/* Near 1, the logarithm's error is absolute. */
f64 rough_log(f64 exact) {
  return exact != 0 && fabs(exact) < 1 ? exact + nudge(exact) * 0x1p-23 : rough(exact);
}

f64 largest(f64 a, f64 b, int keep_nan) {
  if (isnan(a) || isnan(b)) return keep_nan ? NAN : isnan(a) ? b : a;
  return a > b || (a == b && !signbit(a)) ? a : b;
}

f64 smallest(f64 a, f64 b, int keep_nan) { return -largest(-a, -b, keep_nan); }

u64 saturated(f64 x, int bits, int is_signed) {
  f64 limit = ldexp(1, bits - is_signed);
  u64 top = ~(u64)0 >> (64 - bits + is_signed);
  if (isnan(x)) return 0;
  if (x >= limit) return top;
  return is_signed ? (x <= -limit ? ~top : (u64)(s64)x) : x <= 0 ? 0 : (u64)x;
}

f64 directed(long double exact, char mode, int bits) {
  volatile long double input = exact;
  fesetround(mode == 'z' ? FE_TOWARDZERO : mode == 'm' ? FE_DOWNWARD : FE_UPWARD);
  volatile f64 result = bits == 32 ? (f32)input : (f64)input;
  fesetround(FE_TONEAREST);
  return result;
}
