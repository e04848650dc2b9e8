// Attention for a prefill on the 8-bit tensor cores; `ops/attention_bytes.py` gives the maths.
//
// Each query, key and value becomes int8 with one scale, so that a product needs no scaling until
// it is whole. A page's weights, times their values' scales, become uint8 with one scale a row.
// A block takes a page a turn, and its warps drift apart, so that one multiplies while another
// takes its softmax.
#include "attention/byte_page.cuh"
#include "attention/prefill.cuh"
#include "common/copy.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

// Four values times `factor`, rounded to bytes: float32 counts by ones around 1.5 * 2^23.
__device__ __forceinline__ u32 round_four(float4 values, float factor) {
  const auto round = [&](float x) { return bits_as<u32>(fmaf(x, factor, 0x1.8p23f)); };
  return __byte_perm(__byte_perm(round(values.x), round(values.y), 0x0040),
                     __byte_perm(round(values.z), round(values.w), 0x0040), 0x5410);
}

// A warp's 16 rows. A lane's score [j][i] is of row i / 2 and of the key `key_of(j, i % 2)`.
template <int kHeadDim>
struct ByteRows {
  using Page = BytePage<kHeadDim>;
  static constexpr int kSteps = kHeadDim / 32, kChunks = kHeadDim / 8, kOctets = kPageTokens / 8;
  using Scores = float[kOctets][4];
  using Weights = u32[2][4];  // an MMA's A operand for each half of the page

  u32 queries[kSteps][4];
  float query_scales[2];

  // A row's sums count in the unit of its latest page's weights, 2^unit, so they are rescaled on
  // every turn. That costs nothing: `out` and `offsets` are scaled by 2^-149, at which a
  // non-negative integer is its own float32, and so one FMA both rescales and adds a product.
  float peaks[2] = {-1e30f, -1e30f}, units[2] = {-1e30f, -1e30f};
  float totals[2] = {}, out[kChunks][4] = {}, offsets[2] = {};

  __device__ static int key_of(int j, int i) {
    return j / 2 * 16 + thread_index() % 4 * 4 + 2 * i + j % 2;
  }

  // Calls `body(j, i, scale)` for the lane's keys in the octets `first` and `first + 1`.
  template <class Body>
  __device__ __forceinline__ static void with_scales(const float* all, int first, Body body) {
    const float4 four = *reinterpret_cast<const float4*>(all + key_of(first, 0));
    body(first, 0, four.x), body(first + 1, 0, four.y);
    body(first, 1, four.z), body(first + 1, 1, four.w);
  }

  __device__ __forceinline__ void load_query(int r, const bf16* query, bool real) {
    Eight values[kSteps];
    float peak = 1e-9f;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const uint4* source = reinterpret_cast<const uint4*>(query) + 4 * i + threadIdx.x % 4;
      values[i] = unpack<__half>(real ? *source : uint4{});
#pragma unroll
      for (int j = 0; j < 8; ++j) peak = fmaxf(peak, fabsf(values[i][j]));
    }
    peak = lane_max(peak, 4);
    query_scales[r] = peak * (score_scale<kHeadDim>() / 127);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float* v = values[i / 2].v + i % 2 * 4;
      queries[i / 2][i % 2 * 2 + r] = round_four({v[0], v[1], v[2], v[3]}, __fdividef(127, peak));
    }
  }

  // Gives the base-2 logarithms of the weights, times their values' scales.
  __device__ __forceinline__ void score(const typename Page::Keys& keys, Scores& scores) const {
    const int lane = thread_index() % 32;
    const SwizzledRows codes(keys.codes, Page::kRowBytes, lane % 8, lane / 8);
    int sums[kOctets][4] = {};
#pragma unroll
    for (int half = 0; half < kOctets; half += 4) {
#pragma unroll
      for (int i = 0; i < kSteps; i += 2) {
#pragma unroll
        for (int j = half; j < half + 4; ++j) {
          const uint4 k = load_matrices(codes.at(j / 2 * 8, j % 2 * Page::kPieces + 2 * i));
          mma_bytes(sums[j], queries[i], k.x, k.y);
          mma_bytes(sums[j], queries[i + 1], k.z, k.w);
        }
      }
    }
#pragma unroll
    for (int first = 0; first < kOctets; first += 2) {
      with_scales(keys.scales, first, [&](int j, int i, float scale) {
        scores[j][i] = sums[j][i] * scale, scores[j][2 + i] = sums[j][2 + i] * scale;
      });
      with_scales(keys.value_logs, first, [&](int j, int i, float log) {
        scores[j][i] = fmaf(scores[j][i], query_scales[0], log);
        scores[j][2 + i] = fmaf(scores[j][2 + i], query_scales[1], log);
      });
    }
  }

  // Turns scores into `weights`, and gives the old unit in terms of the new.
  __device__ __forceinline__ void weigh(const typename Page::Keys& keys, Scores& scores,
                                        Weights& weights, float (&ratios)[2]) {
    // A page this far below the row's peak no longer lowers the unit, which keeps the sums finite.
    constexpr float kLeastLog = -40;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float tops[2] = {peaks[r] + kLeastLog, scores[0][2 * r + 1]};
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][2 * r + i % 2]);
      const float unit = lane_max(fmaxf(tops[0], tops[1]), 4);
      ratios[r] = fast_exp2(units[r] - unit);
      peaks[r] = fmaxf(peaks[r], unit), units[r] = unit, totals[r] *= ratios[r];
    }
#pragma unroll
    for (int first = 0; first < kOctets; first += 2) {
      with_scales(keys.value_inverses, first, [&](int j, int i, float inverse) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          float& weight = scores[j][2 * r + i];
          weight = fast_exp2(weight - units[r]);
          totals[r] = fmaf(weight, inverse, totals[r]);
        }
      });
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float *even = scores[first] + 2 * r, *odd = scores[first + 1] + 2 * r;
        weights[first / 4][first % 4 + r] = round_four({even[0], odd[0], even[1], odd[1]}, 255);
      }
    }
  }

  __device__ __forceinline__ void accumulate(const typename Page::Values& values,
                                             const Weights& weights, const float (&ratios)[2],
                                             int head_dim) {
    // No value is below -127, so a sum that starts at 127 times the weights stays non-negative.
    int offset[4] = {};
#pragma unroll
    for (const auto& half : weights) mma_bytes<u8>(offset, half, 0x7f7f7f7f, 0x7f7f7f7f);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      offsets[r] = fmaf(offsets[r], ratios[r], bits_as<float>(offset[2 * r]));

    const int lane = thread_index() % 32;
    const SwizzledRows codes(values.codes, Page::kRowBytes, lane, 0);
    // Runs of chunks go through a pipeline of three steps: load, multiply, add.
    constexpr int kRun = 2, kRuns = kChunks / kRun;
    uint4 loaded[kChunks];
    int sums[kChunks][4];
#pragma unroll
    for (int step = 0; step < kRuns + 2; ++step) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int load = step * kRun + i, product = load - kRun, add = product - kRun;
        if (load < kChunks) loaded[load] = load_matrices_transposed(codes.at(0, load));
        if (product >= 0 && product < kChunks) {
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[product][j] = offset[j];
          mma_bytes<u8>(sums[product], weights[0], loaded[product].x, loaded[product].y);
          mma_bytes<u8>(sums[product], weights[1], loaded[product].z, loaded[product].w);
        }
        if (add < 0) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          out[add][j] = fmaf(out[add][j], ratios[j / 2], bits_as<float>(sums[add][j]));
      }
      // This never breaks, but without a branch ptxas starts all products first, and spills.
      if (step > 0 && step % CAPY_BY_TARGET(2, 3, 3) == 0 && step < kRuns && step >= head_dim)
        break;
    }
  }

  // The lane's value i of row r, in the head's chunk c.
  __device__ __forceinline__ float sum(int r, int c, int i) const {
    return (out[c % 2 * Page::kPieces + c / 2][2 * r + i] - offsets[r]) * 0x1p75f * (0x1p74f / 255);
  }
};

// Keys and values have a ring each, so that keys are refilled while values are still being read.
template <class Part>
struct PartRing {
  static constexpr int kDepth = 2;

  Part* const buffers;
  SharedRing<kDepth, kPrefillWarps>& ring;

  __device__ __forceinline__ void fill(u32 turn, const Part& source) const {
    ring.fill(turn % kDepth, thread_index() % 32, sizeof(Part),
              [&](auto copy) { copy(buffers + turn % kDepth, &source, sizeof(Part)); });
  }
  __device__ __forceinline__ const Part& await(u32 turn) const {
    ring.wait(turn % kDepth, turn / kDepth % 2);
    return buffers[turn % kDepth];
  }
  __device__ __forceinline__ bool leaves_last(u32 turn) const {
    return ring.leaves_last(turn % kDepth, thread_index() % 32);
  }
};

// Adds the block's share of `pages` to the results that earlier pages have left.
template <int kHeadDim>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    attend_prefill_bytes_kernel(const __grid_constant__ Attend op,
                                const __grid_constant__ BytePages pages) {
  using Page = BytePage<kHeadDim>;
  using Keys = typename Page::Keys;
  using Values = typename Page::Values;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ SharedRing<2, kPrefillWarps> rings[2];
  __shared__ Row rows[kPrefillRows];

  const Share share(op, kPrefillRows);
  const int step = op.splits.count, own_first = share.tiles.tile(share.tiles.first, 0);
  const auto turns_before = [&](int page) {
    return min(share.turns(), ceil_div(max(0, page - own_first), step));
  };
  const int earlier = turns_before(pages.first), turns = turns_before(pages.stop) - earlier;
  const int first_page = own_first + earlier * step;
  if (!turns) return await_previous_kernel();
  share.describe(op, rows, kPrefillRows);
  if (threadIdx.x < 2) rings[threadIdx.x].init();
  __syncthreads();

  const PartRing<Keys> keys{reinterpret_cast<Keys*>(shared), rings[0]};
  const PartRing<Values> values{reinterpret_cast<Values*>(keys.buffers + 2), rings[1]};
  const auto page = [&](int turn) -> const Page& {
    return Page::of(op, pages, first_page + turn * step, blockIdx.x);
  };
  await_previous_kernel();
  fence_global_for_copies();
  if (const int warp = threadIdx.x / 32; warp < min(turns, 2))
    keys.fill(warp, page(warp).keys), values.fill(warp, page(warp).values);

  ByteRows<kHeadDim> own;
#pragma unroll
  for (int r = 0; r < 2; ++r)
    own.load_query(r, share.query(op, own_row(r)), rows[own_row(r)].result >= 0);

  for (int turn = 0; turn < turns; ++turn) {
    typename ByteRows<kHeadDim>::Scores scores;
    typename ByteRows<kHeadDim>::Weights weights;
    float ratios[2];
    const Keys& own_keys = keys.await(turn);
    own.score(own_keys, scores);
    mask_scores(scores, rows, (first_page + turn * step) * kPageTokens,
                [&](int j, int i) { return own.key_of(j, i); });
    own.weigh(own_keys, scores, weights, ratios);
    if (keys.leaves_last(turn) && turn + 2 < turns) keys.fill(turn + 2, page(turn + 2).keys);
    own.accumulate(values.await(turn), weights, ratios, op.cache.head_dim);
    if (values.leaves_last(turn) && turn + 2 < turns) values.fill(turn + 2, page(turn + 2).values);
  }
  release_next_kernel();

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    store_result<__half, kHeadDim>(op, rows[own_row(r)], Softmax{own.units[r], own.totals[r]},
                                   earlier > 0, [&](int c, int i) { return own.sum(r, c, i); });
  }
}

}  // namespace

void attend_prefill_bytes(const Attend& op, const BytePages& all, Stream stream) {
  require(op.cache.packed() && op.batch.sequences == 1 && op.splits.count,
          "attend: 8-bit products need a long prefill over a quantised cache");
  for (BytePages pages = all; pages.first < all.stop; pages.first = pages.stop) {
    pages.stop = std::min(all.stop, pages.first + all.at_once);
    pages_to_bytes(op, pages, stream);
    with_cache_shape(op.cache, [&]<int kHeadDim, bool>() {
      launch(attend_prefill_bytes_kernel<kHeadDim>, op.grid(kPrefillRows), kPrefillThreads,
             2 * sizeof(BytePage<kHeadDim>), stream, op, pages);
    });
  }
}

}  // namespace capy
