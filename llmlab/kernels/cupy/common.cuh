// What every kernel shares. It is put in front of each .cu file, and includes no CUDA header.

typedef long long i64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
typedef float f32;

// CuPy always compiles with -ftz=true. Inline PTX is exempt, so conversions keep subnormals.
#ifdef __CUDACC__
__device__ inline float f16_to_f32(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
__device__ inline unsigned short f32_to_f16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

__device__ inline unsigned short f32_to_bf16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  unsigned bits = __float_as_uint(x);
  if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fff;  // rounding could turn NaN into infinity
  return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;    // to nearest, ties to even
#endif
}

__device__ inline float widen(f32 x) { return x; }
__device__ inline float widen(f16 x) { return f16_to_f32(x.bits); }
__device__ inline float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline void narrow(float x, f32& out) { out = x; }
__device__ inline void narrow(float x, f16& out) { out.bits = f32_to_f16(x); }
__device__ inline void narrow(float x, bf16& out) { out.bits = f32_to_bf16(x); }

template <typename T>
__device__ inline float round_to(float x) {
  T narrowed;
  narrow(x, narrowed);
  return widen(narrowed);
}

// V neighbouring elements. With V > 1 they move in 16-byte accesses.
template <typename T, int V>
struct alignas(V == 1 ? sizeof(T) : 16) Pack { T at[V]; };

// Every tensor is seen as [n0, n1, n2, width], with strides in elements; a stride of 0 broadcasts.
// The host picks V > 1 only if every row is dense, aligned, and a multiple of V long.
#define SHAPE i64 n0, i64 n1, i64 n2, i64 width
#define TENSOR(T, x) T* x, i64 x##_0, i64 x##_1, i64 x##_2, i64 x##_3
#define ROW(x, index) make_row(x + index.i0 * x##_0 + index.i1 * x##_1 + index.i2 * x##_2, x##_3)

struct RowIndex { i64 i0, i1, i2; };

// A GPU has no divider, and 64 bits take it several times as many instructions as 32.
__device__ inline i64 quotient(i64 a, i64 b) {
  return (a | b) >> 32 ? a / b : i64(unsigned(a) / unsigned(b));
}

__device__ inline RowIndex unravel(i64 row, i64 n1, i64 n2) {
  if (row < n2) return {0, 0, row};  // nearly always, since the host merges what axes it can
  i64 outer = quotient(row, n2), i0 = quotient(outer, n1);
  return {i0, outer - i0 * n1, row - outer * n2};
}

template <typename T>
struct Row {
  T* start;
  i64 stride;

  template <int V>
  __device__ void load(i64 column, float (&out)[V]) const {
    Pack<T, V> pack = *reinterpret_cast<const Pack<T, V>*>(start + column * stride);
#pragma unroll
    for (int i = 0; i < V; ++i) out[i] = widen(pack.at[i]);
  }

  template <int V>
  __device__ void store(i64 column, const float (&values)[V]) const {
    Pack<T, V> pack;
#pragma unroll
    for (int i = 0; i < V; ++i) narrow(values[i], pack.at[i]);
    *reinterpret_cast<Pack<T, V>*>(start + column * stride) = pack;
  }
};

template <typename T>
__device__ inline Row<T> make_row(T* start, i64 stride) { return {start, stride}; }

// Calls body(row index, chunk) for each of a row's chunks, one to a thread.
template <typename Body>
__device__ inline void for_each_chunk(i64 n0, i64 n1, i64 n2, i64 chunks, Body body) {
  i64 total = n0 * n1 * n2 * chunks, step = i64(gridDim.x) * blockDim.x;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < total; i += step) {
    i64 row = i < chunks ? 0 : quotient(i, chunks);
    body(unravel(row, n1, n2), i - row * chunks);
  }
}
