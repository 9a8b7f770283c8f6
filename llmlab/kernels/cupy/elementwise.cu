// Ops in which each output depends on one element of each input.

template <typename T, int V>
__global__ void add(SHAPE, TENSOR(T, out), TENSOR(T, a), TENSOR(T, b)) {
  for_each_chunk(n0, n1, n2, width / V, [&](RowIndex row, i64 chunk) {
    float x[V], y[V];
    ROW(a, row).load(chunk * V, x);
    ROW(b, row).load(chunk * V, y);
#pragma unroll
    for (int i = 0; i < V; ++i) x[i] += y[i];
    ROW(out, row).store(chunk * V, x);
  });
}

template <typename To, typename From, int V>
__global__ void copy(SHAPE, TENSOR(To, dst), TENSOR(From, src)) {
  for_each_chunk(n0, n1, n2, width / V, [&](RowIndex row, i64 chunk) {
    float x[V];
    ROW(src, row).load(chunk * V, x);
    ROW(dst, row).store(chunk * V, x);
  });
}

enum Kind { SILU, GELU, GELU_TANH, RELU };  // in the order of _KINDS in backend.py

__device__ inline float activate(float x, i64 kind) {
  switch (kind) {
    case SILU: return x / (1.0f + expf(-x));
    case GELU: return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case GELU_TANH: return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    default: return x < 0.0f ? 0.0f : x;  // not fmaxf, which would drop a NaN
  }
}

// `gate` may be null.
template <typename T, int V>
__global__ void activation(SHAPE, TENSOR(T, out), TENSOR(T, in), TENSOR(T, gate), i64 kind) {
  for_each_chunk(n0, n1, n2, width / V, [&](RowIndex row, i64 chunk) {
    float x[V], g[V];
    ROW(in, row).load(chunk * V, x);
    if (gate) ROW(gate, row).load(chunk * V, g);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      x[i] = activate(x[i], kind);
      if (gate) x[i] = round_to<T>(x[i]) * g[i];
    }
    ROW(out, row).store(chunk * V, x);
  });
}
