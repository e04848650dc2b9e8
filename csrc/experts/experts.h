// Contracts are in `ops/experts.py`.
#pragma once

#include "linear/linear.h"

namespace capy {

constexpr int kMostExperts = 512;
constexpr int kMostChosen = 15;

// A visit is one token at one expert, numbered `place * tokens + token`; the shared expert has the
// last place. A group is up to `group_size` visits to one expert.
struct Routing {
  int tokens, experts, chosen, groups, group_size;
  Ptr<int> visit_experts;
  Ptr<float> visit_gates;
  Ptr<int> group_experts;  // negative once there are no more groups
  Ptr<int> group_visits;   // [groups][group_size], negative where a group is not full
};

void route(Parts scores, const Routing& routing, Stream stream);
void experts_swiglu(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<bf16> out,
                    Stream stream);
void experts_down(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<float> out,
                  Stream stream);

}  // namespace capy
