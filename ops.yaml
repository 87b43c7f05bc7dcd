# The one definition of every op, in the schema of Paddle's paddle/phi/ops/yaml/ops.yaml.
# We use a subset of it. Every output is `inplace`, and attributes are bool, int64_t, double or
# int64_t[]. An input in `support_trans_dtype` is cast to the kernel's math type, and any other of a
# wrong type is an error. An entry may inherit from another with `<<`. Its `traits` are for Paddle's
# own generators. phi_kernels/funcs/exchange.h says what the packet arguments mean.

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
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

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
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Momentum on plain gradients.
- op: momentum_
  args: (Tensor[] param, Tensor[] grad, Tensor learning_rate, Tensor[] velocity,
    Tensor[] master_param, Tensor skip_update, double momentum, bool use_nesterov=false,
    double lr_scale=1.0, double weight_decay=0.0)
  output: Tensor[](param_out){param.size()}, Tensor[](velocity_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: MomentumInferMeta
  kernel:
    func: momentum
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, skip_update, master_param_out
  inplace: (param -> param_out), (velocity -> velocity_out), (master_param -> master_param_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Sets `found` if a gradient is not finite, or is above `limit`.
- op: check_range_
  args: (Tensor[] grad, Tensor found, double limit)
  output: Tensor(found_out)
  infer_meta:
    func: CheckRangeInferMeta
  kernel:
    func: check_range
  inplace: (found -> found_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# `counters` holds the steps taken, the steps skipped, and the current run of skips.
- op: count_step_
  args: (Tensor counters, Tensor skip_update, int64_t warn_every)
  output: Tensor(counters_out)
  infer_meta:
    func: CountStepInferMeta
  kernel:
    func: count_step
  inplace: (counters -> counters_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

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
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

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
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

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
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# The stages of the gradient exchange, in their order. `bits` is 1, 2 or 4, or 32 for no codec.

# A vocabulary matrix has a `first_token`, its place in the tables by token. Other tensors have -1.

# Writes each tensor's sketch, if `index` is given, and the codes of each matrix's units and tokens.
# `sketch_ends` says at which sum each of side_info's sketches ends. Without it, each has 64.
- op: measure_
  args: (Tensor[] grad, Tensor[] up_residual, Tensor[] down_residual, Tensor[] step,
    Tensor side_info, Tensor workspace, Tensor found, Tensor skip_update, int64_t[] first_slot,
    int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t[] first_token={},
    int64_t[] sketch_ends={}, int64_t own_shard=0, int64_t node_shards=0, int64_t world_size=1,
    int64_t seed=0, double limit=0.0)
  output: Tensor(side_info_out), Tensor(workspace_out), Tensor(found_out)
  infer_meta:
    func: MeasureInferMeta
  kernel:
    func: measure
  optional: up_residual, down_residual, found, skip_update, found_out
  inplace: (side_info -> side_info_out), (workspace -> workspace_out), (found -> found_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Writes each tensor's sketch in float32, as a row of `sums`. With `marks`, it also does the work of
# `mark_nonzero_`, for the tensors whose marks are not empty.
- op: fingerprint_
  args: (Tensor[] x, Tensor[] marks, Tensor sums, Tensor counts, Tensor workspace, Tensor found,
    double limit=0.0)
  output: Tensor(sums_out), Tensor[](marks_out){x.size()}, Tensor(counts_out),
    Tensor(workspace_out), Tensor(found_out)
  infer_meta:
    func: FingerprintInferMeta
  kernel:
    func: fingerprint
  optional: marks, counts, found, marks_out, counts_out, found_out
  inplace: (sums -> sums_out), (marks -> marks_out), (counts -> counts_out),
    (workspace -> workspace_out), (found -> found_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Marks the elements that are not zero; funcs/marks.h has the layout. To a tensor's row of `counts`
# it adds how many have got their mark, and how many have none. Without `marks`, it counts a sample.
- op: mark_nonzero_
  args: (Tensor[] x, Tensor[] marks, Tensor counts, Tensor skip_update)
  output: Tensor[](marks_out){x.size()}, Tensor(counts_out)
  infer_meta:
    func: MarkNonzeroInferMeta
  kernel:
    func: mark_nonzero
  optional: marks, skip_update, marks_out
  inplace: (marks -> marks_out), (counts -> counts_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Sets the elements that have no mark to zero.
- op: keep_marked_
  args: (Tensor[] x, Tensor[] marks)
  output: Tensor[](x_out){x.size()}
  infer_meta:
    func: KeepMarkedInferMeta
  kernel:
    func: keep_marked
  inplace: (x -> x_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Merges several ranks' side information: the first `sketch_bytes` add, and the units are averaged.
- op: combine_
  args: (Tensor received, Tensor side_info, int64_t sketch_bytes)
  output: Tensor(side_info_out)
  infer_meta:
    func: CombineInferMeta
  kernel:
    func: combine
  inplace: (side_info -> side_info_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Estimates the norm of each tensor's mean gradient over `ranks`.
- op: sketch_norm_
  args: (Tensor side_info, Tensor true_norm, int64_t ranks, int64_t[] sketch_ends={})
  output: Tensor(true_norm_out)
  infer_meta:
    func: SketchNormInferMeta
  kernel:
    func: sketch_norm
  inplace: (true_norm -> true_norm_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Without a `residual`, what the codec loses is not kept.
- op: encode_
  args: (Tensor[] grad, Tensor[] residual, Tensor[] step, Tensor packets, Tensor side_info,
    Tensor skip_update, int64_t bits, int64_t[] first_slot, int64_t[] columns={},
    int64_t[] unit_offset={}, int64_t seed=0, bool writes_packets=true, bool writes_residual=true)
  output: Tensor(packets_out), Tensor[](residual_out){grad.size()}
  infer_meta:
    func: EncodeInferMeta
  kernel:
    func: encode
  optional: residual, side_info, skip_update, residual_out
  inplace: (packets -> packets_out), (residual -> residual_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

- op: reduce_
  args: (Tensor received, Tensor[] residual, Tensor[] step, Tensor packets, Tensor side_info,
    Tensor skip_update, int64_t bits, int64_t[] first_slot, int64_t[] numel, int64_t first_shard,
    int64_t world_size, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](residual_out){step.size()}
  infer_meta:
    func: ReduceInferMeta
  kernel:
    func: reduce
  optional: residual, side_info, skip_update, residual_out
  inplace: (packets -> packets_out), (residual -> residual_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# With `grad`, writes the mean and counts the step. With `decoded_norm`, writes the mean's norm, and
# with `token_squares` each token's squared norm. `keep` times the old `grad` joins the mean.
# Marks that are not empty keep only their elements, and `sums` gets the sketches of `fingerprint_`.
- op: decode_
  args: (Tensor packets, Tensor[] grad, Tensor[] step, Tensor[] marks, Tensor decoded_norm,
    Tensor token_squares, Tensor sums, Tensor workspace, Tensor side_info, Tensor skip_update,
    int64_t bits, int64_t[] first_slot, int64_t[] numel, int64_t first_shard, int64_t world_size,
    int64_t sources=1, bool reduced=false, int64_t[] index={}, int64_t[] columns={},
    int64_t[] unit_offset={}, int64_t[] first_token={}, int64_t seed=0, double keep=0.0)
  output: Tensor[](grad_out){step.size()}, Tensor[](step_out){step.size()},
    Tensor(decoded_norm_out), Tensor(token_squares_out), Tensor(sums_out), Tensor(workspace_out)
  infer_meta:
    func: DecodeInferMeta
  kernel:
    func: decode
  optional: grad, marks, decoded_norm, token_squares, sums, workspace, side_info, skip_update,
    grad_out, decoded_norm_out, token_squares_out, sums_out, workspace_out
  inplace: (grad -> grad_out), (step -> step_out), (decoded_norm -> decoded_norm_out),
    (token_squares -> token_squares_out), (sums -> sums_out), (workspace -> workspace_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Turns the squared norms that `decode_` has found into the root of each token's rho.
- op: token_rho_
  args: (Tensor[] step, Tensor token_squares, Tensor side_info, Tensor true_norm,
    Tensor skip_update, int64_t[] first_slot, int64_t[] numel, int64_t[] index, int64_t[] columns,
    int64_t[] unit_offset, int64_t[] first_token)
  output: Tensor(token_roots)
  infer_meta:
    func: TokenRhoInferMeta
  kernel:
    func: token_rho
  optional: skip_update
  inplace: (token_squares -> token_roots)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Multiplies x by its `factor`. Adam will add the square of x + weight_decay * param to moment2, so
# `gain` times the noise in that is taken off moment2: all but x times its `root` of rho is noise.
# `index` is each tensor's place in both tables, and `first_token` that of a root for each token.
- op: rescale_
  args: (Tensor[] x, Tensor[] moment2, Tensor[] param, Tensor factor, Tensor root,
    int64_t[] index={}, int64_t[] first_token={}, double gain=0.0, double weight_decay=0.0)
  output: Tensor[](x_out){x.size()}, Tensor[](moment2_out){x.size()}
  infer_meta:
    func: RescaleInferMeta
  kernel:
    func: rescale
  optional: moment2, param, root, moment2_out
  inplace: (x -> x_out), (moment2 -> moment2_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# gap[i] = x[i] - y[i], in float32 unless x[i] is float64. Each may be of any floating type.
- op: difference_
  args: (Tensor[] x, Tensor[] y, Tensor[] gap)
  output: Tensor[](gap_out){x.size()}
  infer_meta:
    func: DifferenceInferMeta
  kernel:
    func: difference
  inplace: (gap -> gap_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# The updates that read packets. `index` is each tensor's place in the factors and the norms.

# Momentum. The packets have one bit an element, or are dense.
- &sgd
  op: binary_sgd_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] velocity, Tensor[] step,
    Tensor[] master_param, Tensor clip_factor, Tensor skip_update,
    int64_t[] first_slot, double momentum, bool use_nesterov=false, double lr_scale=1.0,
    double weight_decay=0.0, double rescale_grad=1.0, int64_t sources=1, bool reduced=false,
    int64_t[] index={}, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](velocity_out){param.size()},
    Tensor[](step_out){param.size()}, Tensor[](master_param_out){param.size()}
  infer_meta:
    func: BinarySgdInferMeta
  kernel:
    func: binary_sgd
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, clip_factor, skip_update, master_param_out
  inplace: (param -> param_out), (velocity -> velocity_out), (step -> step_out),
    (master_param -> master_param_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# The same, with two bits an element.
- <<: *sgd
  op: ternary_sgd_
  infer_meta:
    func: TernarySgdInferMeta
  kernel:
    func: ternary_sgd
    data_type: param

- op: decode_adamw_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] moment1, Tensor[] moment2,
    Tensor[] beta1_pow, Tensor[] beta2_pow, Tensor[] step, Tensor[] master_param, Tensor side_info,
    Tensor clip_factor, Tensor true_norm, Tensor decoded_norm, Tensor token_roots,
    Tensor skip_update, int64_t bits, int64_t[] first_slot, double beta1=0.9, double beta2=0.999,
    double epsilon=1e-8, double lr_scale=1.0, double weight_decay=0.0, int64_t sources=1,
    bool reduced=false, int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={},
    int64_t[] first_token={}, int64_t uncorrected_steps=0, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](moment1_out){param.size()},
    Tensor[](moment2_out){param.size()}, Tensor[](beta1_pow_out){param.size()},
    Tensor[](beta2_pow_out){param.size()}, Tensor[](step_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: DecodeAdamwInferMeta
  kernel:
    func: decode_adamw
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, side_info, clip_factor, true_norm, decoded_norm, token_roots,
    skip_update, master_param_out
  inplace: (param -> param_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (beta1_pow -> beta1_pow_out), (beta2_pow -> beta2_pow_out), (step -> step_out),
    (master_param -> master_param_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# With sharded moments, the owner advances them in place of `reduce_`, and sends Adam's direction.
- op: reduce_adam_
  args: (Tensor received, Tensor[] moment1, Tensor[] moment2, Tensor[] residual, Tensor[] step,
    Tensor packets, Tensor side_info, Tensor clip_factor, Tensor true_norm, Tensor decoded_norm,
    Tensor token_roots, Tensor skip_update, int64_t bits, int64_t[] first_slot, int64_t[] numel,
    int64_t first_shard, int64_t world_size, double beta1=0.9, double beta2=0.999,
    double epsilon=1e-8, int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={},
    int64_t[] first_token={}, int64_t uncorrected_steps=0, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](moment1_out){step.size()},
    Tensor[](moment2_out){step.size()}, Tensor[](residual_out){step.size()}
  infer_meta:
    func: ReduceAdamInferMeta
  kernel:
    func: reduce_adam
  optional: residual, side_info, clip_factor, true_norm, decoded_norm, token_roots, skip_update,
    residual_out
  inplace: (packets -> packets_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (residual -> residual_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait

# Every rank then moves its weights along that direction.
- op: decode_descend_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] step,
    Tensor[] master_param, Tensor side_info, Tensor skip_update, int64_t bits,
    int64_t[] first_slot, double lr_scale=1.0, double weight_decay=0.0, int64_t[] columns={},
    int64_t[] unit_offset={}, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](step_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: DecodeDescendInferMeta
  kernel:
    func: decode_descend
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, side_info, skip_update, master_param_out
  inplace: (param -> param_out), (step -> step_out), (master_param -> master_param_out)
  traits: pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait
