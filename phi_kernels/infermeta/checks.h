// The checks that InferMeta functions are made of. Each error names the op, argument and value.
#pragma once

#include <string>
#include <vector>

#include "paddle/phi/core/kernel_registry.h"

#define PADDLE_EXT_REQUIRE(condition, ...)                                     \
  do {                                                                         \
    if (!(condition)) PADDLE_THROW(phi::errors::InvalidArgument(__VA_ARGS__)); \
  } while (false)

namespace paddle_ext {

using phi::DataType;

// Half types compute in float32.
inline DataType MathType(DataType dtype) {
  return dtype == DataType::FLOAT64 ? dtype : DataType::FLOAT32;
}

inline bool IsHalf(DataType dtype) {
  return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16;
}

struct Meta {
  const char* op;
  const char* name;
  int index;  // in its list, or -1
  // Null if absent. Not a MetaTensor, whose getters cost more than updating a small tensor.
  const phi::DenseTensorMeta* meta;

  explicit operator bool() const { return meta; }
  DataType dtype() const { return meta->dtype; }
  const phi::DDim& dims() const { return meta->dims; }
  // phi::product is a call into another library, for each of thousands of tensors.
  int64_t numel() const {
    int64_t product = meta->dims.size() < 0 ? 0 : 1;
    for (int axis = 0; axis < meta->dims.size(); ++axis) product *= meta->dims.Get()[axis];
    return product;
  }

  std::string Label() const {
    return std::string(op) + ": " + name + (index < 0 ? "" : "[" + std::to_string(index) + "]");
  }

  const Meta& Is(std::initializer_list<DataType> allowed) const {
    for (DataType one : allowed) {
      if (one == dtype()) return *this;
    }
    IsNot(allowed);
  }

  [[noreturn]] __attribute__((noinline)) void IsNot(std::initializer_list<DataType> allowed) const {
    std::string names;
    for (DataType one : allowed) {
      const std::string spelled = phi::DataTypeToString(one);
      if (names.find(" " + spelled) == std::string::npos) names += " or " + spelled;
    }
    PADDLE_THROW(phi::errors::InvalidArgument("%s must be %s, but is %s.", Label(), names.substr(4),
                                              phi::DataTypeToString(dtype())));
  }

  const Meta& IsFloating() const {
    return Is({DataType::FLOAT32, DataType::FLOAT64, DataType::FLOAT16, DataType::BFLOAT16});
  }

  const Meta& Holds(int64_t count) const {
    PADDLE_EXT_REQUIRE(numel() == count, "%s must hold %d elements, but has the shape [%s].",
                       Label(), count, dims());
    return *this;
  }

  // Passes where an optional argument is absent.
  void IsScalar(DataType dtype) const {
    if (*this) Is({dtype}).Holds(1);
  }
};

struct MetaList {
  const char* op;
  const char* name;
  std::vector<Meta> items;

  explicit operator bool() const { return !items.empty(); }
  size_t size() const { return items.size(); }
  const Meta& operator[](size_t i) const { return items[i]; }

  void Counts(const char* other, size_t count) const {
    PADDLE_EXT_REQUIRE(count == size(), "%s: %s has %d items, but %s has %d.", op, other, count,
                       name, size());
  }
};

// The generated code calls it on an op's lists of tensors, before the op's own checks.
inline void CheckLengths(std::initializer_list<const MetaList*> lists) {
  const MetaList* first = nullptr;
  for (const MetaList* list : lists) {
    if (!*list) continue;
    if (!first) first = list;
    first->Counts(list->name, list->size());
  }
}

// The arguments that every update op has.
template <typename Args>
void CheckUpdate(const Args& a) {
  const DataType dtype = a.param[0].dtype();
  a.learning_rate.IsScalar(MathType(dtype));
  a.skip_update.IsScalar(DataType::BOOL);
  PADDLE_EXT_REQUIRE(!a.master_param || IsHalf(dtype),
                     "%s: master_param is for half types, but param is %s.", a.param.op,
                     phi::DataTypeToString(dtype));
  for (size_t i = 0; i < a.param.size(); ++i) {
    a.param[i].Is({dtype});
    if (a.master_param) a.master_param[i].Is({DataType::FLOAT32}).Holds(a.param[i].numel());
  }
}

template <typename Args>
void CheckAdamOptions(const Args& a) {
  const char* op = a.moment1.op;
  for (const auto& [name, beta] : {std::pair{"beta1", a.beta1}, {"beta2", a.beta2}}) {
    PADDLE_EXT_REQUIRE(beta >= 0 && static_cast<float>(beta) < 1,
                       "%s: %s must be in [0, 1), but is %g.", op, name, beta);
  }
  PADDLE_EXT_REQUIRE(a.epsilon >= 0, "%s: epsilon must not be negative, but is %g.", op, a.epsilon);
}

}  // namespace paddle_ext
