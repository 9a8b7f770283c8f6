// Rotary position embedding. The axes are [batch, heads, tokens, width].

// A thread rotates V pairs, or passes on V of the dimensions after the first 2 * pairs.
template <typename T, int V, bool INTERLEAVED>
__global__ void rope(SHAPE, TENSOR(T, out), TENSOR(T, in), TENSOR(T, cosines), TENSOR(T, sines),
                     i64 pairs) {
  for_each_chunk(n0, n1, n2, (width - pairs) / V, [&](RowIndex row, i64 chunk) {
    Row<T> x = ROW(in, row), y = ROW(out, row);
    i64 pair = chunk * V;
    float loaded[2][V], c[V], s[V];
    if (pair >= pairs) {
      x.load(pairs + pair, loaded[0]);
      y.store(pairs + pair, loaded[0]);
      return;
    }
    i64 first = INTERLEAVED ? 2 * pair : pair, second = first + (INTERLEAVED ? V : pairs);
    x.load(first, loaded[0]);
    x.load(second, loaded[1]);
    ROW(cosines, row).load(pair, c);
    ROW(sines, row).load(pair, s);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      int j = INTERLEAVED ? 2 * i : i, k = INTERLEAVED ? 2 * i + 1 : V + i;
      float a = loaded[j / V][j % V], b = loaded[k / V][k % V];
      loaded[j / V][j % V] = a * c[i] - b * s[i];
      loaded[k / V][k % V] = b * c[i] + a * s[i];
    }
    y.store(first, loaded[0]);
    y.store(second, loaded[1]);
  });
}
