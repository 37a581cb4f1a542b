/* What translated kernels and the stand-in driver share. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

typedef union {
  u64 u64;
  u32 u32;
  u16 u16;
  u8 u8;
  s64 s64;
  s32 s32;
  s16 s16;
  s8 s8;
  f32 f32;
  f64 f64;
} Reg;

enum { READY, AT_WARP, AT_BARRIER, DONE };
enum { LOAD, STORE, ATOMIC };

typedef struct Thread {
  Reg* registers;
  int resume, state;
  u32 tid, lane, warp, block_size, block[3], grid[3];
  u32 members, offer; /* of the warp-wide instruction that it waits at */
  const u32* offers;  /* every lane's, once all have arrived */
  void** parameters;
  u32 steps;   /* warp-wide instructions passed */
  char* local; /* an address in it is an offset, even after cvta */
} Thread;

typedef struct {
  int (*step)(Thread*);
  int registers;
} Kernel;

void fault(Thread*, const char* where, const char* format, ...);
void device_print(const char* format, const char* values);
void* global(Thread*, u64 address, int size, int access, const char* where);
void* shared(Thread*, u64 address, int size, const char* where);
void* load_shared(Thread*, u64 address, int size, const char* where);
void store_shared(Thread*, u64 address, int size, const void* value, const char* where);
u32 shuffle_source(char mode, u32 lane, u32 b, u32 c);
u32 permute(u32 a, u32 b, u32 selector);
u32 lookup3(u32 a, u32 b, u32 c, u32 table);
u64 bit_field(u64 a, u32 start, u32 length, int bits, int is_signed);
u64 bit_insert(u64 a, u64 b, u32 start, u32 length, int bits);
u64 bit_reverse(u64 a, int bits);
f64 from_bf16(u16), from_f16(u16);
u16 to_bf16(f64), to_f16(f64);
u8 to_fp8(f64, int mantissa_bits);
f64 rough(f64), rough_log(f64);
f64 flush(f64), coarse(f64), largest(f64, f64, int keep_nan), smallest(f64, f64, int keep_nan);
u64 saturated(f64, int bits, int is_signed);
f64 directed(long double exact, char mode, int bits);
