// Ops that reduce over a row. A block takes a row at a time.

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

// Gives every thread the result. Blocks are whole warps.
template <typename Op>
__device__ inline float block_reduce(float own) {
  __shared__ float by_warp[32];
  own = warp_reduce<Op>(own);
  unsigned lane = threadIdx.x % 32;
  if (lane == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();  // all are written
  own = lane < blockDim.x / 32 ? by_warp[lane] : Op::start();
  __syncthreads();  // all are read, so the next row may write
  return warp_reduce<Op>(own);
}

// One thread's share of a row, in chunks of V. Each op passes over it several times, so the first
// HELD chunks are read once, into registers. Only a wider row has a rest that is read each time.
template <typename T, int V>
struct Share {
  static constexpr int HELD = 4;  // as _HELD in launching.py
  Row<T> row;
  i64 width;
  float held[HELD][V];

  __device__ Share(Row<T> row, i64 width) : row(row), width(width) {
#pragma unroll
    for (int k = 0; k < HELD; ++k)
      if (column(k) < width) row.load(column(k), held[k]);
  }

  __device__ static int column(int k) { return (threadIdx.x + k * blockDim.x) * V; }

  // Calls body(column, chunk, is_held). What it writes to a held chunk stays for the next pass.
  template <typename Body>
  __device__ void each(Body body) {
#pragma unroll
    for (int k = 0; k < HELD; ++k)
      if (column(k) < width) body(column(k), held[k], true);
    for (i64 at = column(HELD); at < width; at += blockDim.x * V) {
      float x[V];
      row.load(at, x);
      body(at, x, false);
    }
  }

  // Reduces term(x) over the whole row.
  template <typename Op, typename Term>
  __device__ float reduce(Term term) {
    float own = Op::start();
    each([&](i64, float (&x)[V], bool) {
#pragma unroll
      for (int i = 0; i < V; ++i) own = Op::join(own, term(x[i]));
    });
    return block_reduce<Op>(own);
  }
};

template <typename T, int V>
__global__ void rms_norm(SHAPE, TENSOR(T, out), TENSOR(T, in), TENSOR(T, weight), float eps,
                         float offset, i64 cast_first) {
  for (i64 r = blockIdx.x; r < n0 * n1 * n2; r += gridDim.x) {
    RowIndex row = unravel(r, n1, n2);
    Share<T, V> share(ROW(in, row), width);
    float squares = share.template reduce<Sum>([](float x) { return x * x; });
    float scale = rsqrtf(squares / width + eps);
    share.each([&](i64 column, float (&x)[V], bool) {
      float w[V];
      ROW(weight, row).load(column, w);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        float normed = x[i] * scale;
        x[i] = (cast_first ? round_to<T>(normed) : normed) * (w[i] + offset);
      }
      ROW(out, row).store(column, x);
    });
  }
}

// `bias` may be null. The variance is taken about the mean, in a pass of its own, so that a large
// mean does not cancel it away.
template <typename T, int V>
__global__ void layer_norm(SHAPE, TENSOR(T, out), TENSOR(T, in), TENSOR(T, weight),
                           TENSOR(T, bias), float eps) {
  for (i64 r = blockIdx.x; r < n0 * n1 * n2; r += gridDim.x) {
    RowIndex row = unravel(r, n1, n2);
    Share<T, V> share(ROW(in, row), width);
    float mean = share.template reduce<Sum>([](float x) { return x; }) / width;
    float squares = share.template reduce<Sum>([=](float x) { return (x - mean) * (x - mean); });
    float scale = rsqrtf(squares / width + eps);
    share.each([&](i64 column, float (&x)[V], bool) {
      float w[V], b[V] = {};
      ROW(weight, row).load(column, w);
      if (bias) ROW(bias, row).load(column, b);
#pragma unroll
      for (int i = 0; i < V; ++i) x[i] = (x[i] - mean) * scale * w[i] + b[i];
      ROW(out, row).store(column, x);
    });
  }
}

template <typename T, int V>
__global__ void softmax(SHAPE, TENSOR(T, out), TENSOR(T, in)) {
  for (i64 r = blockIdx.x; r < n0 * n1 * n2; r += gridDim.x) {
    RowIndex row = unravel(r, n1, n2);
    Share<T, V> share(ROW(in, row), width);
    float top = share.template reduce<Max>([](float x) { return x; });
    float scale = 1.0f / share.template reduce<Sum>([=](float& x) { return x = expf(x - top); });
    share.each([&](i64 column, float (&x)[V], bool is_held) {
#pragma unroll
      for (int i = 0; i < V; ++i) x[i] = (is_held ? x[i] : expf(x[i] - top)) * scale;
      ROW(out, row).store(column, x);
    });
  }
}
