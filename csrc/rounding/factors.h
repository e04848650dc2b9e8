// The factors that NVFP4's vendor GEMM leaves out, for whichever kernel reads its results.
#pragma once

namespace capy {

// Both are null if the results are complete.
struct Factors {
  const float *of_tokens, *of_columns;
  int tokens, columns;
};

}  // namespace capy
