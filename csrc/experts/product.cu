// The experts' products for banks in the plain formats.
#include "experts/product.cuh"

namespace capy {
namespace {

using namespace experts;

template <int... kSizes>
using Plain = Shape<PlainDecoders, kSizes...>;

void launch_products(Products op, Stream stream) {
  count_tiles(op);
  if (op.routing.group_size != 8) return launch_shape<Plain<2, 4, 1, 2, 1>>(op, stream);
  if (op.swiglu) return launch_shape<Plain<1, 1, 4, 2, kWarps>>(op, stream);
  // The ring holds all of a short row before the first product has ended.
  launch_shape<Plain<1, 1, 2, 4, 1>>(op, stream);
}

}  // namespace

void experts_swiglu(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<bf16> out,
                    Stream stream) {
  launch_products({bank, routing, x, out, nullptr}, stream);
}

void experts_down(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<float> out,
                  Stream stream) {
  launch_products({bank, routing, x, nullptr, out}, stream);
}

}  // namespace capy
