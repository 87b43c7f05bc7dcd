# The ops that programs saved in format 1 call, by these names and with these arguments. They say
# `row` for a shard.

- &encode
  op: binary_encode_
  args: (Tensor[] grad, Tensor[] residual, Tensor[] step, Tensor packets, Tensor skip_update,
    int64_t[] first_slot, int64_t[] row_numel={}, int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](residual_out){grad.size()}
  infer_meta:
    func: Format1BinaryEncodeInferMeta
  kernel:
    func: binary_encode
  optional: residual, skip_update, residual_out
  inplace: (packets -> packets_out), (residual -> residual_out)

- <<: *encode
  op: ternary_encode_
  infer_meta:
    func: Format1TernaryEncodeInferMeta
  kernel:
    func: ternary_encode

- <<: *encode
  op: dense_encode_
  infer_meta:
    func: Format1DenseEncodeInferMeta
  kernel:
    func: dense_encode

- &reduce
  op: binary_reduce_
  args: (Tensor received, Tensor[] residual, Tensor[] step, Tensor packets, Tensor skip_update,
    int64_t[] first_slot, int64_t[] numel, int64_t first_row, int64_t world_size,
    int64_t[] row_numel={}, int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](residual_out){step.size()}
  infer_meta:
    func: Format1BinaryReduceInferMeta
  kernel:
    func: binary_reduce
  optional: residual, skip_update, residual_out
  inplace: (packets -> packets_out), (residual -> residual_out)

- <<: *reduce
  op: ternary_reduce_
  infer_meta:
    func: Format1TernaryReduceInferMeta
  kernel:
    func: ternary_reduce

- <<: *reduce
  op: dense_reduce_
  infer_meta:
    func: Format1DenseReduceInferMeta
  kernel:
    func: dense_reduce

- &sgd
  op: binary_sgd_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] velocity, Tensor[] step,
    Tensor[] master_param, Tensor skip_update, int64_t[] first_slot, bool reduced, double mu,
    bool use_nesterov=false, double lr_scale=1.0, double weight_decay=0.0,
    double rescale_grad=1.0, int64_t[] row_numel={}, int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](velocity_out){param.size()},
    Tensor[](step_out){param.size()}, Tensor[](master_param_out){param.size()}
  infer_meta:
    func: Format1BinarySgdInferMeta
  kernel:
    func: binary_sgd
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, skip_update, master_param_out
  inplace: (param -> param_out), (velocity -> velocity_out), (step -> step_out),
    (master_param -> master_param_out)

- <<: *sgd
  op: ternary_sgd_
  infer_meta:
    func: Format1TernarySgdInferMeta
  kernel:
    func: ternary_sgd
    data_type: param

- <<: *sgd
  op: dense_sgd_
  infer_meta:
    func: Format1DenseSgdInferMeta
  kernel:
    func: dense_sgd
    data_type: param

# The reduce of the AdamW forms: the owner advances its moments, and sends Adam's direction down.
- &moments
  op: binary_moments_
  args: (Tensor received, Tensor[] moment1, Tensor[] moment2, Tensor[] residual, Tensor[] step,
    Tensor packets, Tensor skip_update, int64_t[] first_slot, int64_t[] numel, int64_t first_row,
    int64_t world_size, double beta1, double beta2, double epsilon, int64_t[] row_numel={},
    int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](moment1_out){step.size()},
    Tensor[](moment2_out){step.size()}, Tensor[](residual_out){step.size()}
  infer_meta:
    func: Format1BinaryMomentsInferMeta
  kernel:
    func: binary_moments
  optional: residual, skip_update, residual_out
  inplace: (packets -> packets_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (residual -> residual_out)

- <<: *moments
  op: ternary_moments_
  infer_meta:
    func: Format1TernaryMomentsInferMeta
  kernel:
    func: ternary_moments

- <<: *moments
  op: dense_moments_
  infer_meta:
    func: Format1DenseMomentsInferMeta
  kernel:
    func: dense_moments

- &adamw
  op: binary_adamw_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] step,
    Tensor[] master_param, Tensor skip_update, int64_t[] first_slot, double lr_scale=1.0,
    double weight_decay=0.0, int64_t[] row_numel={}, int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](step_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: Format1BinaryAdamwInferMeta
  kernel:
    func: binary_adamw
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, skip_update, master_param_out
  inplace: (param -> param_out), (step -> step_out), (master_param -> master_param_out)

- <<: *adamw
  op: ternary_adamw_
  infer_meta:
    func: Format1TernaryAdamwInferMeta
  kernel:
    func: ternary_adamw
    data_type: param

- <<: *adamw
  op: dense_adamw_
  infer_meta:
    func: Format1DenseAdamwInferMeta
  kernel:
    func: dense_adamw
    data_type: param
