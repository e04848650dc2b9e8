// Chooses each token's experts, and sorts the visits into groups by counting.
//
// One block sorts. It also chooses, if it has a warp for each token.
#include <algorithm>

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "experts/experts.h"

namespace capy {
namespace {

constexpr int kThreads = 1024, kChoosingWarps = 4;
static_assert(kMostExperts < kThreads && kMostChosen < 32);

// Ordered as the scores are, and never 0, so that even a padding token's NaNs name real experts.
__device__ inline u32 key_of(float score) {
  const u32 bits = __float_as_uint(score);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

__device__ inline float score_of(u32 key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// One warp; lane `place` gets that place's expert. Ties go to the lower number.
template <int kPerLane>
__device__ int choose(const Parts& scores, const Routing& routing, int token) {
  const int lane = threadIdx.x % 32;
  float sums[kPerLane] = {}, shared_score = 0;
#pragma unroll 2
  for (int part = 0; part < scores.count; ++part) {
    const float* row =
        static_cast<const float*>(scores.data) + (part * scores.tokens + token) * scores.width;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      sums[i] += 32 * i + lane < routing.experts ? row[32 * i + lane] : 0;
    shared_score += row[routing.experts];
  }
  u32 keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    keys[i] = 32 * i + lane < routing.experts ? key_of(sums[i]) : 0;

  int own = routing.experts;
  float score = -INFINITY;
  for (int place = 0; place < routing.chosen; ++place) {
    u32 key = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > key) key = keys[i], expert = 32 * i + lane;
    }
    const u32 best = __reduce_max_sync(kAllLanes, key);
    expert = __reduce_min_sync(kAllLanes, key == best ? expert : ~0u);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
    if (lane == place) own = expert, score = score_of(best);
  }
  const float weight = __expf(score - __shfl_sync(kAllLanes, score, 0)), total = lane_sum(weight);
  const float gate = lane < routing.chosen ? weight / total : sigmoid(shared_score);
  if (lane <= routing.chosen) routing.visit_gates[lane * routing.tokens + token] = gate;
  return own;
}

// The sum of `value` over the threads before this one.
__device__ int sum_before(int value) {
  __shared__ int warp_sums[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int through = value;
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) warp_sums[warp] = through;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, lane < warp ? warp_sums[lane] : 0) + through - value;
}

// `each_visit(body)` calls `body(visit, expert)` for this thread's share of the visits.
template <class EachVisit>
__device__ void sort_visits(const Routing& routing, EachVisit each_visit) {
  __shared__ int counts[kThreads];
  const int thread = threadIdx.x, size = routing.group_size;
  counts[thread] = 0;
  for (int i = thread; i < routing.groups; i += kThreads) routing.group_experts[i] = -1;
  for (int i = thread; i < routing.groups * size; i += kThreads) routing.group_visits[i] = -1;
  __syncthreads();
  each_visit([&](int, int expert) { atomicAdd(&counts[expert], 1); });
  __syncthreads();

  const int groups = ceil_div(counts[thread], size), first = sum_before(groups);
  for (int group = first; group < first + groups; ++group) routing.group_experts[group] = thread;
  counts[thread] = first * size;
  __syncthreads();
  // The order within an expert varies from run to run, and no result depends on it.
  each_visit(
      [&](int visit, int expert) { routing.group_visits[atomicAdd(&counts[expert], 1)] = visit; });
}

template <int kPerLane>
__global__ void __launch_bounds__(kThreads) route_kernel(Parts scores, Routing routing) {
  await_previous_kernel();
  release_next_kernel();
  const int token = threadIdx.x / 32, place = threadIdx.x % 32;
  const int expert = token < routing.tokens ? choose<kPerLane>(scores, routing, token) : 0;
  sort_visits(routing, [&](auto body) {
    if (token < routing.tokens && place <= routing.chosen)
      body(place * routing.tokens + token, expert);
  });
}

template <int kPerLane>
__global__ void __launch_bounds__(32 * kChoosingWarps)
    choose_kernel(Parts scores, Routing routing) {
  release_and_await();
  const int token = blockIdx.x * kChoosingWarps + threadIdx.x / 32, place = threadIdx.x % 32;
  if (token >= routing.tokens) return;
  const int expert = choose<kPerLane>(scores, routing, token);
  if (place <= routing.chosen) routing.visit_experts[place * routing.tokens + token] = expert;
}

__global__ void __launch_bounds__(kThreads) sort_kernel(Routing routing) {
  await_previous_kernel();
  release_next_kernel();
  sort_visits(routing, [&](auto body) {
    for (int visit = threadIdx.x; visit < (routing.chosen + 1) * routing.tokens; visit += kThreads)
      body(visit, routing.visit_experts[visit]);
  });
}

template <int kPerLane>
void launch_route(Parts scores, const Routing& routing, Stream stream) {
  if (routing.tokens <= kThreads / 32) {
    return launch(route_kernel<kPerLane>, 1, kThreads, 0, stream, scores, routing);
  }
  launch(choose_kernel<kPerLane>, ceil_div(routing.tokens, kChoosingWarps), 32 * kChoosingWarps, 0,
         stream, scores, routing);
  launch(sort_kernel, 1, kThreads, 0, stream, routing);
}

}  // namespace

void route(Parts scores, const Routing& routing, Stream stream) {
  require(routing.experts <= kMostExperts && scores.is_float &&
              routing.chosen <= std::min(kMostChosen, routing.experts),
          "route: too many experts, or scores that are not float32");
  (routing.experts <= 256 ? launch_route<8> : launch_route<kMostExperts / 32>)(scores, routing,
                                                                               stream);
}

}  // namespace capy
