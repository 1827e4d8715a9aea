#include "profile/summary/operators.h"

#include <algorithm>

namespace steppe::profiling {
namespace {

constexpr std::string_view kPublicOperators =
    "Abs Acos Acosh Adagrad Adam Add AffineGrid And ArgMax ArgMin ArrayFeatureExtractor Asin Asinh Atan Atanh "
    "Attention AveragePool BatchNormalization BeamSearch Bernoulli BiasAdd BiasDropout BiasGelu BiasSoftmax "
    "BiasSplitGelu Binarizer BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast "
    "CastLike CastMap CategoryMapper CausalConvWithState Ceil Celu CenterCropPad Clip Col2Im Compress Concat "
    "ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT "
    "DeformConv DepthToSpace DequantizeLinear DequantizePacked Det DictVectorizer Div Dropout DynamicQuantizeLSTM "
    "DynamicQuantizeLinear DynamicQuantizeMatMul Einsum Elu EmbedLayerNormalization Equal Erf Exp Expand Expm1 "
    "EyeLike FastGelu FeatureVectorizer Flatten FlexAttention Floor FusedConv FusedGemm FusedMatMul GRU Gather "
    "GatherElements GatherND GeGLU Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Gradient Greater "
    "GreaterOrEqual GreedySearch GridSample GroupNorm GroupNormalization GroupQueryAttention GroupedMatMul "
    "HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If ImageDecoder Imputer InstanceNormalization "
    "IsInf IsNaN LRN LSTM LabelEncoder LayerNormalization LeakyRelu Less LessOrEqual LinearAttention "
    "LinearClassifier LinearRegressor Log Log1p LogCumSumExp LogSoftmax Loop LpNormalization LpPool MatMul "
    "MatMulInteger MatMulIntegerToFloat MatMulNBits Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization "
    "MelWeightMatrix MemcpyFromHost MemcpyToHost Min Mish Mod Momentum Mul MultiHeadAttention Multinomial Neg "
    "NegativeLogLikelihoodLoss NhwcConv NhwcFusedConv NhwcMaxPool NonMaxSuppression NonZero Normalizer Not OneHot "
    "OneHotEncoder Optional OptionalGetElement OptionalHasElement Or PRelu Pack Pad Pow QAttention QGemm QLinearAdd "
    "QLinearConv QLinearMatMul QLinearMul QuantizeLinear QuickGelu RMSNormalization RNN RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reformat RegexFullMatch "
    "Relu ReorderInput ReorderOutput Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round STFT "
    "SVMClassifier SVMRegressor Sampling Scaler Scan Scatter ScatterElements ScatterND Selu SequenceAt "
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap Shape Shrink Sigmoid "
    "Sign SimplifiedLayerNormalization Sin Sinh Size SkipLayerNormalization SkipSimplifiedLayerNormalization Slice "
    "Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze StringConcat "
    "StringNormalizer StringSplit Sub Sum SwiGLU Swish Tan Tanh TensorScatter TfIdfVectorizer ThresholdedRelu Tile "
    "TopK Transpose TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor Trilu Unique Unpack Unsqueeze "
    "Upsample Where Xor ZipMap ";

}  // namespace

bool is_one_of(std::string_view word, std::string_view words) {
  if (word.empty() || word.find(' ') != std::string_view::npos) return false;
  for (std::size_t at = words.find(word); at != std::string_view::npos; at = words.find(word, at + 1)) {
    const std::size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

bool is_public_operator(std::string_view op_type) { return is_one_of(op_type, kPublicOperators); }

std::string_view family_of(std::string_view op_type) {
  for (const std::string_view prefix : {"Nhwc", "Fused"}) {
    if (op_type.starts_with(prefix)) op_type.remove_prefix(prefix.size());
  }
  if (op_type == "Gemm") return "MatMul";
  return op_type == "Upsample" ? "Resize" : op_type;
}

bool is_matrix_operator(std::string_view op_type) {
  return is_one_of(family_of(op_type), "Conv ConvTranspose MatMul Attention MultiHeadAttention LSTM GRU");
}

void put_matrix_operators_first(std::span<ProfileNode> nodes) {
  std::stable_partition(nodes.begin(), nodes.end(),
                        [](const ProfileNode& node) { return is_matrix_operator(node.op_type); });
}

bool holds_nodes(std::string_view op_type) {
  return is_one_of(op_type, "If Loop Scan SequenceMap BeamSearch GreedySearch Sampling WhisperBeamSearch");
}

bool is_device_copy(std::string_view op_type) { return op_type == "MemcpyToHost" || op_type == "MemcpyFromHost"; }

bool is_layout_change(std::string_view op_type) { return is_one_of(op_type, "ReorderInput ReorderOutput Reformat"); }

const std::string& operator_of(const ProfileKernel& kernel) {
  for (const ProfileNode& node : kernel.nodes) {
    if (!node.op_type.empty()) return node.op_type;
  }
  return kernel.kind;
}

const std::string& name_of(const ProfileKernel& kernel) {
  return kernel.name.empty() && !kernel.nodes.empty() ? kernel.nodes[0].name : kernel.name;
}

}  // namespace steppe::profiling
