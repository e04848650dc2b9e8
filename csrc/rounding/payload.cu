// A rank's share of a sum in eight bits: all the codes, then a BF16 scale for each sixteen.
#include "common/launch.cuh"
#include "rounding/rounding.h"
#include "rounding/sixteen.cuh"

namespace capy {
namespace {

constexpr int kThreads = 256;

__global__ void pack_payload_kernel(const bf16* x, int groups, uint4* out) {
  release_and_await();
  const int group = blockIdx.x * kThreads + threadIdx.x;
  if (group >= groups) return;
  const Sixteen values(x + size_t(16) * group);
  const bf16 scale = fmaxf(values.peak() / 127, 0x1p-60f);
  const float inverse = 1 / float(scale);
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int code = max(-127, min(__float2int_rn(values[i] * inverse), 127));
    words[i / 4] |= u32(code & 255) << i % 4 * 8;
  }
  out[group] = {words[0], words[1], words[2], words[3]};
  reinterpret_cast<bf16*>(out + groups)[group] = scale;
}

// Exact, so the sum of two does not depend on which rank's comes first.
__device__ inline Eight unpack_payload(const u8* payload, int groups, int eight) {
  const u64 codes = reinterpret_cast<const u64*>(payload)[eight];
  const float scale = reinterpret_cast<const bf16*>(payload + size_t(16) * groups)[eight / 2];
  return Eight::of([&](int i) { return int8_t(codes >> 8 * i) * scale; });
}

__global__ void add_payloads_kernel(const u8* a, const u8* b, int groups, bf16* out) {
  release_and_await();
  const int eight = blockIdx.x * kThreads + threadIdx.x;
  if (eight >= 2 * groups) return;
  (unpack_payload(a, groups, eight) + unpack_payload(b, groups, eight))
      .store(out + size_t(8) * eight);
}

}  // namespace

void pack_payload(Ptr<const bf16> x, int groups, Ptr<u8> out, Stream stream) {
  launch(pack_payload_kernel, ceil_div(groups, kThreads), kThreads, 0, stream, x, groups,
         reinterpret_cast<uint4*>(out.data));
}

void add_payloads(Ptr<const u8> a, Ptr<const u8> b, int groups, Ptr<bf16> out, Stream stream) {
  launch(add_payloads_kernel, ceil_div(2 * groups, kThreads), kThreads, 0, stream, a, b, groups,
         out);
}

}  // namespace capy
