// Ops that reduce over a row. A block takes a row at a time; its later reads come from the cache.

struct Sum {
  __device__ static float start() { return 0.0f; }
  __device__ static float join(float a, float b) { return a + b; }
};

// fmaxf drops a NaN. The softmax meets it again in its sum.
struct Max {
  __device__ static float start() { return __uint_as_float(0xff800000u); }
  __device__ static float join(float a, float b) { return fmaxf(a, b); }
};

template <typename Op>
__device__ inline float warp_reduce(float x) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) x = Op::join(x, __shfl_xor_sync(0xffffffffu, x, lanes));
  return x;
}

// Reduces term(x) over a row, and gives every thread the result. Blocks are whole warps.
template <typename Op, int V, typename T, typename Term>
__device__ inline float reduce_row(Row<T> row, i64 width, Term term) {
  __shared__ float by_warp[32];
  float own = Op::start();
  for (i64 column = threadIdx.x * V; column < width; column += blockDim.x * V) {
    float x[V];
    row.load(column, x);
#pragma unroll
    for (int i = 0; i < V; ++i) own = Op::join(own, term(x[i]));
  }
  own = warp_reduce<Op>(own);
  unsigned lane = threadIdx.x % 32;
  if (lane == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();  // all are written
  own = lane < blockDim.x / 32 ? by_warp[lane] : Op::start();
  __syncthreads();  // all are read, so the next row may write
  return warp_reduce<Op>(own);
}

template <typename T, int V>
__global__ void rms_norm(SHAPE, TENSOR(T, out), TENSOR(T, in), TENSOR(T, weight), float eps,
                         float offset, i64 cast_first) {
  for (i64 r = blockIdx.x; r < n0 * n1 * n2; r += gridDim.x) {
    RowIndex row = unravel(r, n1, n2);
    float squares = reduce_row<Sum, V>(ROW(in, row), width, [](float x) { return x * x; });
    float scale = rsqrtf(squares / width + eps);
    for (i64 column = threadIdx.x * V; column < width; column += blockDim.x * V) {
      float x[V], w[V];
      ROW(in, row).load(column, x);
      ROW(weight, row).load(column, w);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        float normed = x[i] * scale;
        x[i] = (cast_first ? round_to<T>(normed) : normed) * (w[i] + offset);
      }
      ROW(out, row).store(column, x);
    }
  }
}

// `bias` may be null. The variance is taken about the mean, in a pass of its own, so that a large
// mean does not cancel it away.
template <typename T, int V>
__global__ void layer_norm(SHAPE, TENSOR(T, out), TENSOR(T, in), TENSOR(T, weight),
                           TENSOR(T, bias), float eps) {
  for (i64 r = blockIdx.x; r < n0 * n1 * n2; r += gridDim.x) {
    RowIndex row = unravel(r, n1, n2);
    float mean = reduce_row<Sum, V>(ROW(in, row), width, [](float x) { return x; }) / width;
    float squares =
        reduce_row<Sum, V>(ROW(in, row), width, [=](float x) { return (x - mean) * (x - mean); });
    float scale = rsqrtf(squares / width + eps);
    for (i64 column = threadIdx.x * V; column < width; column += blockDim.x * V) {
      float x[V], w[V], b[V] = {};
      ROW(in, row).load(column, x);
      ROW(weight, row).load(column, w);
      if (bias) ROW(bias, row).load(column, b);
#pragma unroll
      for (int i = 0; i < V; ++i) x[i] = (x[i] - mean) * scale * w[i] + b[i];
      ROW(out, row).store(column, x);
    }
  }
}

template <typename T, int V>
__global__ void softmax(SHAPE, TENSOR(T, out), TENSOR(T, in)) {
  for (i64 r = blockIdx.x; r < n0 * n1 * n2; r += gridDim.x) {
    RowIndex row = unravel(r, n1, n2);
    float top = reduce_row<Max, V>(ROW(in, row), width, [](float x) { return x; });
    float share =
        1.0f / reduce_row<Sum, V>(ROW(in, row), width, [=](float x) { return expf(x - top); });
    for (i64 column = threadIdx.x * V; column < width; column += blockDim.x * V) {
      float x[V];
      ROW(in, row).load(column, x);
#pragma unroll
      for (int i = 0; i < V; ++i) x[i] = expf(x[i] - top) * share;
      ROW(out, row).store(column, x);
    }
  }
}
