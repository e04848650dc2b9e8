// MTP's shuffling of hidden states. Torch's kernels for it would break the dependent launches.
#include "common/launch.cuh"
#include "common/tree.cuh"
#include "norm/add_norm.cuh"
#include "norm/norm.h"

namespace capy {
namespace {

// Grid: a sequence's tokens, sequences. With spans, `hidden` has each seq_id's last round, of which
// the kept path is read.
__global__ void __launch_bounds__(1024)
    join_kernel(AddNorm op, const bf16* left, Rows<const bf16> hidden, const Span* spans) {
  const Eight gains = op.load_gain();
  const int row = spans ? spans[blockIdx.y].seq_id : blockIdx.y, width = op.parts.width;
  int column = blockIdx.x;
  if (spans && column < spans[blockIdx.y].count)
    column = column_at(column, spans[blockIdx.y].skipped);
  await_previous_kernel();
  release_next_kernel();
  const size_t token = blockIdx.y * gridDim.x + blockIdx.x;
  const Eight own = Eight::load(hidden[row] + op.offset(column));
  Eight::load(left + op.offset(token)).store(op.normed.at(2 * token, op.column()));
  op.total += token * width, op.normed.data = op.normed.at(2 * token + 1, 0);
  op.finish(0, own, gains);
}

// Grid: sequences.
__global__ void __launch_bounds__(1024)
    last_rows_kernel(const uint4* x, const Span* spans, int width, uint4* out) {
  const int row = blockIdx.x * width + max(spans[blockIdx.x].count - 1, 0);
  await_previous_kernel();
  release_next_kernel();
  out[blockIdx.x * blockDim.x + threadIdx.x] = x[row * blockDim.x + threadIdx.x];
}

// Grid: a sequence's tokens, sequences.
__global__ void __launch_bounds__(1024)
    save_rows_kernel(const uint4* x, const Span* spans, Rows<bf16> states) {
  release_and_await();
  if (blockIdx.x >= spans[blockIdx.y].count) return;
  const int within = blockIdx.x * blockDim.x + threadIdx.x;
  reinterpret_cast<uint4*>(states[spans[blockIdx.y].seq_id])[within] =
      x[blockIdx.y * gridDim.x * blockDim.x + within];
}

}  // namespace

void join_normed(Ptr<const bf16> left, Rows<const bf16> hidden, Ptr<const Span> spans,
                 int sequences, int width, int size, Ptr<const float> gain, float eps,
                 Ptr<float> scratch, Ptr<bf16> out, Stream stream) {
  const AddNorm op{{.width = size}, nullptr, gain, eps, scratch, {out, size}};
  launch(join_kernel, dim3(width, sequences), op.threads(), 0, stream, op, left, hidden, spans);
}

void last_rows(Ptr<const bf16> x, Ptr<const Span> spans, int sequences, int width, int size,
               Ptr<bf16> out, Stream stream) {
  launch(last_rows_kernel, sequences, size / 8, 0, stream, reinterpret_cast<const uint4*>(x.data),
         spans, width, reinterpret_cast<uint4*>(out.data));
}

void save_rows(Ptr<const bf16> x, Ptr<const Span> spans, int sequences, int width, int size,
               Rows<bf16> states, Stream stream) {
  launch(save_rows_kernel, dim3(width, sequences), size / 8, 0, stream,
         reinterpret_cast<const uint4*>(x.data), spans, states);
}

}  // namespace capy
