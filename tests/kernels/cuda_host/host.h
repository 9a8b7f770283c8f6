// Runs CUDA C++ on the CPU, for tests. Each CUDA thread of a block is a fiber, so __syncthreads and
// warp shuffles really wait. One warp runs as far ahead as the barriers let it before the next starts,
// which exposes a missing barrier.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static  // blocks run one after another

struct Index { unsigned x; };
static Index threadIdx, blockIdx, blockDim, gridDim;

inline float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
inline unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
// On a GPU these two are one PTX instruction each.
inline float f16_to_f32(unsigned short bits) { _Float16 x; memcpy(&x, &bits, 2); return x; }
inline unsigned short f32_to_f16(float wide) {
  _Float16 x = wide;
  unsigned short bits;
  memcpy(&bits, &x, 2);
  return bits;
}

namespace host {

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum Order { FORWARD, BACKWARD, SHUFFLED };
struct Fiber { ucontext_t context; State state; float offered, received; int partner; };

constexpr size_t STACK = 64 * 1024;
static Fiber fibers[1024];
static char stacks[1024][STACK];
static ucontext_t scheduler;
static std::function<void()> body;
static const char* failure;

inline void wait(State state) {
  fibers[threadIdx.x].state = state;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

inline void fiber_main() { body(); wait(DONE); }

inline std::vector<unsigned> sequence(unsigned n, int order) {
  static std::mt19937 random(0);
  std::vector<unsigned> indices(n);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == BACKWARD) std::reverse(indices.begin(), indices.end());
  if (order == SHUFFLED) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

inline unsigned count(unsigned first, unsigned n, State state) {
  return std::count_if(fibers + first, fibers + first + n, [=](Fiber& f) { return f.state == state; });
}

inline void run_warp(unsigned first, int order) {
  while (!failure) {
    for (unsigned lane : sequence(32, order)) {
      threadIdx.x = first + lane;
      if (fibers[threadIdx.x].state == READY) swapcontext(&scheduler, &fibers[threadIdx.x].context);
      if (failure) return;
    }
    unsigned shuffling = count(first, 32, AT_SHUFFLE);
    if (shuffling == 0) return;
    if (shuffling < 32) failure = "only part of a warp reached a shuffle";
    for (Fiber* f = fibers + first; f < fibers + first + 32 && !failure; ++f) {
      f->received = fibers[first + f->partner].offered;
      f->state = READY;
    }
  }
}

inline void run_block(int order) {
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&fibers[t].context);
    fibers[t].context.uc_stack = {stacks[t], 0, STACK};
    makecontext(&fibers[t].context, fiber_main, 0);
  }
  do {
    for (unsigned t = 0; t < blockDim.x; ++t) fibers[t].state = READY;
    for (unsigned warp : sequence(blockDim.x / 32, order)) run_warp(32 * warp, order);
    unsigned waiting = count(0, blockDim.x, AT_BARRIER);
    if (!failure && waiting && waiting < blockDim.x) failure = "only part of a block reached a barrier";
  } while (!failure && count(0, blockDim.x, DONE) < blockDim.x);
}

// NumPy's letters for the types that Python must pass.
template <typename T>
constexpr char letter = std::is_pointer_v<T> ? 'L'
                        : std::is_same_v<T, long long> ? 'l'
                        : std::is_same_v<T, float> ? 'f' : '?';

template <typename... Args, size_t... I>
void call(void (*kernel)(Args...), void** args, std::index_sequence<I...>) {
  kernel(*static_cast<Args*>(args[I])...);
}

// Returns what went wrong, or null.
template <typename... Args>
const char* launch(void (*kernel)(Args...), unsigned blocks, unsigned threads, void** args,
                   const char* types, int order) {
  if (std::string{letter<Args>...} != types) return "the arguments do not match the kernel's";
  if (!blocks || blocks > 0x7fffffffu || !threads || threads > 1024 || threads % 32) return "bad grid";
  gridDim.x = blocks, blockDim.x = threads, failure = nullptr;
  body = [=] { call(kernel, args, std::index_sequence_for<Args...>{}); };
  for (unsigned block : sequence(blocks, order)) {
    blockIdx.x = block;
    if (!failure) run_block(order);
  }
  return failure;
}

}  // namespace host

inline void __syncthreads() { host::wait(host::AT_BARRIER); }

inline float __shfl_xor_sync(unsigned, float x, int lanes) {
  host::Fiber& self = host::fibers[threadIdx.x];
  self.offered = x, self.partner = (threadIdx.x % 32) ^ lanes;
  host::wait(host::AT_SHUFFLE);
  return self.received;
}

// -fsanitize=alignment calls this before an access that would fault on a GPU. It does not return.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  host::failure = "misaligned address";
  host::wait(host::DONE);
}
