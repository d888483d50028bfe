// Weight arguments: dense or packed matrices, alone or stacked by expert.
#pragma once

#include "binding/layout.h"
#include "formats/mxfp4/format.h"
#include "linear/params.h"
#include "ops/formats.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

struct WeightNames {
  const char *dense, *blocks, *codes, *scales;  // MXFP4's codes are called blocks.
};

inline constexpr WeightNames kWeightNames = {"weight", "weight.blocks", "weight.codes", "weight.scales"};

// A weight as an op's schema has it.
struct WeightOperands {
  const Tensor& data;
  const OptionalTensor& scales;  // None if it is dense.
  int64_t format;
};

inline std::string weight_schema(const std::string& name) {
  return "Tensor " + name + ", Tensor? " + name + "_scales, int " + name + "_format";
}

inline int64_t planar_scale_alignment(const Call& call) { return call.on_gpu() ? 4 : 1; }

// The params of a conversion serve both directions, so they point at their input as if it were writable.
template <class T = uint8_t>
T* input_run(Call& call, const Argument& argument, int64_t alignment) {
  return const_cast<T*>(contiguous<T>(call, argument, alignment));
}

inline DType dequantized_dtype(const Call& call, torch::headeronly::ScalarType type) {
  using torch::headeronly::ScalarType;
  if (type == ScalarType::BFloat16) return DType::kBF16;
  if (type == ScalarType::Half) return DType::kF16;
  call.check(type == ScalarType::Float, "dtype is ", torch::headeronly::toString(type),
             ", but must be bfloat16, float16 or float32");
  return DType::kF32;
}

// Scales are [..., K/32]. Blocks are [..., K/32, 16] or [..., K/2].
inline void check_mxfp4(const Call& call, const Argument& blocks, const Argument& scales) {
  call.check(blocks.dtype == torch_uint8(), blocks, " must be uint8, int8 or float4_e2m1fn_x2");
  call.check(scales.dtype == torch_uint8(), scales, " must be uint8, int8 or float8_e8m0fnu");
  call.check(scales.dims() > 0, scales, " must have shape [..., N, K/32]");
  const int last = scales.dims() - 1;
  const bool split = blocks.dims() == scales.dims() + 1;
  const bool matches =
      (split || blocks.dims() == scales.dims()) &&
      std::equal(scales.sizes.begin(), scales.sizes.begin() + last + split, blocks.sizes.begin()) &&
      blocks.size(-1) == (split ? 1 : scales.size(-1)) * mxfp4::kBlockBytes;
  call.check(matches, blocks, " must have shape [..., N, K/32, 16] or [..., N, K/2], where ", scales,
             " is [..., N, K/32]");
}

// How many blocks the last dimension holds, when each takes `width` elements of it.
inline int64_t blocks_per_row(const Call& call, const Argument& argument, int width) {
  call.check(argument.dims() > 0 && argument.size(-1) % width == 0, argument,
             " must have a last dimension that is a multiple of ", width);
  return argument.size(-1) / width;
}

// A checked weight. Nothing is copied until `for_kernel` is called.
class WeightArgument {
 public:
  enum Stacking { kSingle, kByExpert };

  // A dense weight has the dtype of `x`.
  WeightArgument(const Call& call, const WeightNames& names, WeightOperands weight, Stacking stacking,
                 const Argument& x)
      : format_(weight.format == kDenseCode   ? WeightFormat::kDense
                : weight.format == kMxfp4Code ? WeightFormat::kMxfp4
                                              : WeightFormat::kPlanar),
        data_(call.argument(is_dense()   ? names.dense
                            : is_mxfp4() ? names.blocks
                                         : names.codes,
                            weight.data)),
        row_dim_(stacking == kByExpert) {
    call.check(weight.scales.has_value() != is_dense(), data_,
               " must have scales if, and only if, it is packed");
    if (is_dense()) {
      call.check_same_dtype(data_, x);
    } else if (scales_ = call.argument(names.scales, *weight.scales); is_mxfp4()) {
      check_mxfp4(call, data_, *scales_);
    } else {
      planar_ = planar_layout(call, data_, *scales_, weight.format);
    }
    const Argument& matrix = is_mxfp4() ? *scales_ : data_;
    call.check(matrix.dims() == row_dim_ + 2, matrix, " must have shape [", row_dim_ ? "E, " : "", "N, ",
               is_dense()   ? "K]"
               : is_mxfp4() ? "K/32]"
                            : "bytes]");
    experts = call.bounded(data_, row_dim_ ? data_.size(0) : 1, "experts", kMaxExperts);
    n = call.bounded(data_, data_.size(row_dim_), "output features", kMaxLinearFeatures);
    const int64_t units = is_mxfp4() ? matrix.size(-1) : planar_.units;
    k = call.bounded(data_, is_dense() ? matrix.size(-1) : units * planar::kUnitWeights, "input features",
                     kMaxLinearFeatures);
    call.check(k % 8 == 0, data_, " must have a last dimension that is a multiple of 8");
  }

  int experts, n, k;

  const Argument& argument() const { return data_; }
  bool empty() const { return experts == 0 || n == 0 || k == 0; }

  Weights for_kernel(Call& call) const {
    Weights weights{};
    weights.experts = experts;
    weights.n = n;
    weights.k = k;
    weights.format = format_;
    weights.planar = planar_;
    if (scales_) {
      locate(aligned_rows(call, data_, row_dim_ + 1, weight_alignment(call, data_)),
             is_mxfp4() ? k / 2 : planar_.code_bytes, weights.data, weights.expert_stride,
             weights.row_stride);
      locate(aligned_rows(call, *scales_, row_dim_ + 1, is_mxfp4() ? 1 : planar_scale_alignment(call)),
             scales_->size(-1), weights.scales, weights.scale_expert_stride, weights.scale_row_stride);
    } else if (const std::optional<Argument> transposed = readable_transpose(call)) {
      weights.is_transposed = true;
      locate(*transposed, n, weights.data, weights.expert_stride, weights.row_stride);
    } else {
      locate(aligned_rows(call, data_, row_dim_ + 1, weight_alignment(call, data_)), k, weights.data,
             weights.expert_stride, weights.row_stride);
    }
    return weights;
  }

 private:
  bool is_dense() const { return format_ == WeightFormat::kDense; }
  bool is_mxfp4() const { return format_ == WeightFormat::kMxfp4; }

  // The weight as [..., K, N], if that is how it is stored and the kernels can read it there.
  std::optional<Argument> readable_transpose(Call& call) const {
    if (data_.strides[row_dim_] != 1 || n % 8 != 0) return std::nullopt;
    Shape sizes = data_.sizes.vec(), strides = data_.strides.vec();
    std::swap(sizes[row_dim_], sizes[row_dim_ + 1]);
    std::swap(strides[row_dim_], strides[row_dim_ + 1]);
    const Argument transposed(data_.name, call.keep(restrided(data_.tensor, sizes, strides)));
    if (!has_aligned_rows(transposed, row_dim_ + 1, weight_alignment(call, data_))) return std::nullopt;
    return transposed;
  }

  void locate(const Argument& aligned, int64_t row_length, const uint8_t*& data, int64_t& expert_stride,
              int64_t& row_stride) const {
    const int64_t bytes = element_bytes(aligned.dtype);
    data = static_cast<const uint8_t*>(aligned.data());
    expert_stride = experts > 1 ? aligned.strides[0] * bytes : 0;
    row_stride = stride_of(aligned, row_dim_, row_length) * bytes;
  }

  WeightFormat format_;
  Argument data_;
  std::optional<Argument> scales_;
  planar::Layout planar_{};
  int row_dim_;
};

// What a linear layer gives when it has no input features, or no output to write.
inline Tensor bias_alone(Tensor out, const OptionalTensor& bias) {
  if (!bias) return zeroed(out);
  copy_into(out, *bias);
  return out;
}

inline void check_features(const Call& call, const Argument& x, int64_t features, const Argument& weight) {
  call.check(x.dims() > 0 && x.size(-1) == features, x, " must have a last dimension of ", features,
             ", to match ", weight);
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
