// Runs an op through PHI: casts, InferMeta, then the registry's kernel.
#pragma once

#include <vector>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext::glue {

inline constexpr int kAnyType = -1;

enum class AttrType { kBool, kInt, kDouble, kInts };

struct Op {
  struct Input {
    const char* name;
    bool is_list = false;
    bool optional = false;
    bool trans_dtype = false;
  };
  struct Attr {
    const char* declaration;
    AttrType type;
  };
  struct Output {
    const char* name;
    int input;
  };

  const char* name;
  std::string registered_name;
  std::vector<Input> inputs;
  std::vector<Attr> attrs;
  std::vector<Output> outputs;
  int data_type_input = kAnyType;
  void (*infer_meta)(phi::KernelContext&) = nullptr;
};

struct Call {
  // The tensors of each input; none for one that is absent.
  std::vector<std::vector<const paddle::Tensor*>> inputs;
  std::vector<phi::Attribute> attrs;
};

// In the order of ops.yaml.
const Op& OpAt(int64_t index);

// Null unless it is dense.
const phi::DenseTensor* DenseOf(const paddle::Tensor& tensor);
bool IsContiguous(const phi::DenseTensorMeta& meta);
// A tensor's data is three pointers away. Waiting for each in turn would take longer than updating
// a small tensor.
void Prefetch(const std::vector<const paddle::Tensor*>& tensors);

Meta MetaAt(phi::KernelContext& ctx, int index, const char* op, const char* name);
MetaList MetaListAt(phi::KernelContext& ctx, int index, const char* op, const char* name);

// Returns false, having changed nothing, if it `checks_strides` and a tensor is not contiguous.
bool Run(const Op& op, const Call& call, bool checks_strides = false);

// Static programs reach an op as a custom op, in a form for PIR and one for the legacy IR.
bool RegisterCustomOp(const Op& op, paddle::KernelFunc run);
Call CallOf(const Op& op, paddle::CustomOpKernelContext& context);

}  // namespace paddle_ext::glue
