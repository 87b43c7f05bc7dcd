# The one definition of every op, in the schema of Paddle's paddle/phi/ops/yaml/ops.yaml.
# docs/architecture.md says what is generated from it, and what the packet arguments mean.

- op: asgd_
  args: (Tensor[] param, Tensor[] grad, Tensor learning_rate, Tensor[] d, Tensor[] y, Tensor[] m,
    Tensor[] y_scale, Tensor[] filled, Tensor[] master_param, Tensor batch_index,
    Tensor skip_update, double lr_scale=1.0, double weight_decay=0.0)
  output: Tensor[](param_out){param.size()}, Tensor[](d_out){param.size()},
    Tensor[](y_out){param.size()}, Tensor[](m_out){param.size()},
    Tensor[](y_scale_out){param.size()}, Tensor[](filled_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: AsgdInferMeta
  kernel:
    func: asgd
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: y_scale, filled, master_param, batch_index, skip_update, y_scale_out, filled_out,
    master_param_out
  inplace: (param -> param_out), (d -> d_out), (y -> y_out), (m -> m_out),
    (y_scale -> y_scale_out), (filled -> filled_out), (master_param -> master_param_out)

# Adam, and with `decoupled` AdamW. Giving `moment2_max` turns AMSGrad on.
- op: adam_
  args: (Tensor[] param, Tensor[] grad, Tensor learning_rate, Tensor[] moment1, Tensor[] moment2,
    Tensor[] moment2_max, Tensor[] beta1_pow, Tensor[] beta2_pow, Tensor[] master_param,
    Tensor skip_update, double beta1=0.9, double beta2=0.999, double epsilon=1e-8,
    double lr_scale=1.0, double weight_decay=0.0, bool decoupled=false)
  output: Tensor[](param_out){param.size()}, Tensor[](moment1_out){param.size()},
    Tensor[](moment2_out){param.size()}, Tensor[](moment2_max_out){param.size()},
    Tensor[](beta1_pow_out){param.size()}, Tensor[](beta2_pow_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: AdamInferMeta
  kernel:
    func: adam
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: moment2_max, master_param, skip_update, moment2_max_out, master_param_out
  inplace: (param -> param_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (moment2_max -> moment2_max_out), (beta1_pow -> beta1_pow_out), (beta2_pow -> beta2_pow_out),
    (master_param -> master_param_out)

# Sets `found` if a gradient is not finite, or is above `limit`.
- op: check_range_
  args: (Tensor[] grad, Tensor found, double limit)
  output: Tensor(found_out)
  infer_meta:
    func: CheckRangeInferMeta
  kernel:
    func: check_range
  inplace: (found -> found_out)

# `counters` holds the steps taken, the steps skipped, and the current run of skips.
- op: count_step_
  args: (Tensor counters, Tensor skip_update, int64_t warn_every)
  output: Tensor(counters_out)
  infer_meta:
    func: CountStepInferMeta
  kernel:
    func: count_step
  inplace: (counters -> counters_out)

# Fills row `row[i]` of the float64 `table` from `x[i]`; funcs/summary.h lists the columns.
- op: summarise_
  args: (Tensor[] x, Tensor table, Tensor bounds, int64_t[] row)
  output: Tensor(table_out)
  infer_meta:
    func: SummariseInferMeta
  kernel:
    func: summarise
  optional: bounds
  inplace: (table -> table_out)

# Adds a tile of a contrastive loss's logits to the float64 log-sum-exps of its rows and columns.
- op: fold_tile_
  args: (Tensor logits, Tensor row_totals, Tensor column_totals, int64_t diagonal)
  output: Tensor(row_totals_out), Tensor(column_totals_out)
  infer_meta:
    func: FoldTileInferMeta
  kernel:
    func: fold_tile
    data_type: logits
  inplace: (row_totals -> row_totals_out), (column_totals -> column_totals_out)

# Turns each logit into the sum of its probabilities in its row and in its column.
- op: weigh_tile_
  args: (Tensor logits, Tensor row_totals, Tensor column_totals, int64_t diagonal)
  output: Tensor(logits_out)
  infer_meta:
    func: WeighTileInferMeta
  kernel:
    func: weigh_tile
    data_type: logits
  inplace: (logits -> logits_out)

# Each stage of the exchange has one signature, and an op for each codec.
- &encode
  op: binary_encode_
  args: (Tensor[] grad, Tensor[] residual, Tensor[] step, Tensor packets, Tensor skip_update,
    int64_t[] first_slot, int64_t[] row_numel={}, int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](residual_out){grad.size()}
  infer_meta:
    func: BinaryEncodeInferMeta
  kernel:
    func: binary_encode
  optional: residual, skip_update, residual_out
  inplace: (packets -> packets_out), (residual -> residual_out)

- <<: *encode
  op: ternary_encode_
  infer_meta:
    func: TernaryEncodeInferMeta
  kernel:
    func: ternary_encode

- <<: *encode
  op: dense_encode_
  infer_meta:
    func: DenseEncodeInferMeta
  kernel:
    func: dense_encode

- &reduce
  op: binary_reduce_
  args: (Tensor received, Tensor[] residual, Tensor[] step, Tensor packets, Tensor skip_update,
    int64_t[] first_slot, int64_t[] numel, int64_t first_row, int64_t world_size,
    int64_t[] row_numel={}, int64_t[] mask_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](residual_out){step.size()}
  infer_meta:
    func: BinaryReduceInferMeta
  kernel:
    func: binary_reduce
  optional: residual, skip_update, residual_out
  inplace: (packets -> packets_out), (residual -> residual_out)

- <<: *reduce
  op: ternary_reduce_
  infer_meta:
    func: TernaryReduceInferMeta
  kernel:
    func: ternary_reduce

- <<: *reduce
  op: dense_reduce_
  infer_meta:
    func: DenseReduceInferMeta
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
    func: BinarySgdInferMeta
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
    func: TernarySgdInferMeta
  kernel:
    func: ternary_sgd
    data_type: param

- <<: *sgd
  op: dense_sgd_
  infer_meta:
    func: DenseSgdInferMeta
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
    func: BinaryMomentsInferMeta
  kernel:
    func: binary_moments
  optional: residual, skip_update, residual_out
  inplace: (packets -> packets_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (residual -> residual_out)

- <<: *moments
  op: ternary_moments_
  infer_meta:
    func: TernaryMomentsInferMeta
  kernel:
    func: ternary_moments

- <<: *moments
  op: dense_moments_
  infer_meta:
    func: DenseMomentsInferMeta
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
    func: BinaryAdamwInferMeta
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
    func: TernaryAdamwInferMeta
  kernel:
    func: ternary_adamw
    data_type: param

- <<: *adamw
  op: dense_adamw_
  infer_meta:
    func: DenseAdamwInferMeta
  kernel:
    func: dense_adamw
    data_type: param
