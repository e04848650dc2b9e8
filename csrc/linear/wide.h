// The products of many tokens, to which `gemm` and `gguf::gemm` hand such calls.
#pragma once

#include "linear/linear.h"

namespace capy {

// The most tokens that a block of the plain formats takes.
constexpr int kWideGroupTokens = 64;

// Whether it is faster than the kernels of `gemm.cu`.
bool suits_wide_gemm(const Weight& weight, int tokens);
void wide_gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out,
               Epilogue epilogue, int parts, int sms, Stream stream);
// Every segment must be NVFP4, or every one FP8.
void wide_float_gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out,
                     Epilogue epilogue, int parts, int sms, Stream stream);

namespace gguf {

// Every segment must be of ggml's types.
void wide_gemm(const capy::Weight& weight, bool interleaved, Rows<const bf16> x, int tokens,
               Rows<void> out, Epilogue epilogue, int parts, int sms, Stream stream);

}  // namespace gguf
}  // namespace capy
