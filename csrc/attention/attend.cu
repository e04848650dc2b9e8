// Attention over the paged cache: a kernel for rounds or for prefill, then the merge of its splits.
#include "attention/attend.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

constexpr int kMergeThreads = 256;

// Block: a head's lanes, ways that divide its splits among them, (token, head) pairs.
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ Attend op, int count, Rows<const bf16> gate, bf16* out) {
  __shared__ Eight sums[kMergeThreads];
  __shared__ float totals[kMergeThreads];
  release_next_kernel();
  const HeadLanes lanes;
  const int size = op.cache.head_dim, own_pair = blockIdx.x * blockDim.z + threadIdx.z;
  const int pair = min(own_pair, count - 1), row = pair / op.heads, token = row % op.width;
  const size_t index = pair;
  const Span span = op.spans[row / op.width];
  const int earliest = op.first_visible(span, token) / kTileTokens,
            first_split = earliest % op.splits;
  const int tiles =
      token < span.count ? op.last_visible(span, token) / kTileTokens + 1 - earliest : 0;
  const auto has_keys = [&](int s) {
    return s < op.splits && s - first_split + (s < first_split) * op.splits < tiles;
  };
  await_previous_kernel();

  const float* log_sums = op.log_sums + index * op.splits;
  const Eight gates =
      gate.data ? Eight::load(gate[row] + pair % op.heads * size + 8 * lanes.index) : Eight{};
  float peak = -INFINITY;
  for (int s = lanes.index; s < op.splits; s += lanes.count)
    peak = fmaxf(peak, has_keys(s) ? log_sums[s] : -INFINITY);
  Eight sum = {};
  float total = 0;
  for (int first = threadIdx.y; first < op.splits; first += 8 * blockDim.y) {
    Eight partials[8] = {};  // all in flight before the first is used
    float logs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int s = first + i * blockDim.y;
      logs[i] = has_keys(s) ? log_sums[s] : -INFINITY;
      if (has_keys(s))
        partials[i] = Eight::load(op.partials + (index * op.splits + s) * size + 8 * lanes.index);
    }
    peak = lanes.max(peak, size);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (logs[i] == -INFINITY) continue;
      const float weight = fast_exp2(logs[i] - peak);
      sum = sum + partials[i] * weight, total += weight;
    }
  }
  if (blockDim.y > 1) {
    const int own = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    sums[own] = sum, totals[own] = total;
    __syncthreads();
    if (threadIdx.y) return;
    for (int way = 1; way < blockDim.y; ++way)
      sum = sum + sums[own + way * blockDim.x], total += totals[own + way * blockDim.x];
  }
  sum = sum * (total ? __fdividef(1, total) : 0);
  if (op.cache.rotate_values) sum = lanes.hadamard(sum);
  if (gate.data) sum = Eight::of([&](int i) { return sum[i] * sigmoid(gates[i]); });
  if (own_pair < count) sum.store(out + index * size + 8 * lanes.index);
}

}  // namespace

void attend(Ptr<const bf16> queries, int heads, Rows<const bf16> gate, Ptr<const Span> spans,
            int sequences, int width, const KvCache& cache, int window, bool causal, bool prefill,
            int splits, Ptr<float> partials, Ptr<float> log_sums, Ptr<bf16> out, Stream stream) {
  const Attend op{queries, heads,  spans,  sequences, width,   cache,
                  window,  causal, splits, partials,  log_sums};
  (prefill ? attend_prefill : attend_round)(op, stream);
  const int lanes = cache.head_dim / 8, ways = prefill ? 1 : 8, count = sequences * width * heads;
  const dim3 block(lanes, ways, kMergeThreads / lanes / ways);
  launch(merge_kernel, ceil_div(count, block.z), block, 0, stream, op, count, gate, out);
}

}  // namespace capy
