// Joins Paddle's custom-op interface to PHI: casts, InferMeta, then the registry's kernel.
#pragma once

#include <vector>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext::glue {

inline constexpr int kAnyType = -1;

struct Op {
  struct Input {
    const char* name;
    bool is_list;
    bool optional;
    bool trans_dtype;
  };
  struct Attr {
    const char* declaration;
    phi::Attribute (*read)(const paddle::any&);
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
  int data_type_input;
  void (*infer_meta)(phi::KernelContext&);
};

template <typename T>
phi::Attribute ReadAttr(const paddle::any& carried) {
  return paddle::any_cast<T>(carried);
}
template <>
phi::Attribute ReadAttr<double>(const paddle::any& carried);

Meta MetaAt(phi::KernelContext& ctx, int index, const char* op, const char* name);
MetaList MetaListAt(phi::KernelContext& ctx, int index, const char* op, const char* name);

void Run(const Op& op, paddle::CustomOpKernelContext& call);

// Registers the op's three forms, one for each mode.
bool Register(const Op& op, paddle::KernelFunc run);

}  // namespace paddle_ext::glue
