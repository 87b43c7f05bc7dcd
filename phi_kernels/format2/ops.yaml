# The ops that programs saved in format 2 call, where ops.yaml no longer has them in this form.

- op: measure_
  args: (Tensor[] grad, Tensor[] up_residual, Tensor[] down_residual, Tensor[] step,
    Tensor side_info, Tensor workspace, Tensor found, Tensor skip_update, int64_t[] first_slot,
    int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t own_shard=0,
    int64_t node_shards=0, int64_t world_size=1, int64_t seed=0, double limit=0.0)
  output: Tensor(side_info_out), Tensor(workspace_out), Tensor(found_out)
  infer_meta:
    func: Format2MeasureInferMeta
  kernel:
    func: measure
  optional: up_residual, down_residual, found, skip_update, found_out
  inplace: (side_info -> side_info_out), (workspace -> workspace_out), (found -> found_out)

- op: sketch_norm_
  args: (Tensor side_info, Tensor true_norm, int64_t ranks)
  output: Tensor(true_norm_out)
  infer_meta:
    func: Format2SketchNormInferMeta
  kernel:
    func: sketch_norm
  inplace: (true_norm -> true_norm_out)

- op: decode_
  args: (Tensor packets, Tensor[] grad, Tensor[] step, Tensor decoded_norm, Tensor workspace,
    Tensor side_info, Tensor skip_update, int64_t bits, int64_t[] first_slot, int64_t[] numel,
    int64_t first_shard, int64_t world_size, int64_t sources=1, bool reduced=false,
    int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t seed=0)
  output: Tensor[](grad_out){step.size()}, Tensor[](step_out){step.size()},
    Tensor(decoded_norm_out), Tensor(workspace_out)
  infer_meta:
    func: Format2DecodeInferMeta
  kernel:
    func: decode
  optional: grad, decoded_norm, workspace, side_info, skip_update, grad_out, decoded_norm_out,
    workspace_out
  inplace: (grad -> grad_out), (step -> step_out), (decoded_norm -> decoded_norm_out),
    (workspace -> workspace_out)

- op: decode_momentum_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] velocity, Tensor[] step,
    Tensor[] master_param, Tensor clip_factor, Tensor skip_update, int64_t bits,
    int64_t[] first_slot, double momentum, bool use_nesterov=false, double lr_scale=1.0,
    double weight_decay=0.0, double rescale_grad=1.0, int64_t sources=1, bool reduced=false,
    int64_t[] index={}, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](velocity_out){param.size()},
    Tensor[](step_out){param.size()}, Tensor[](master_param_out){param.size()}
  infer_meta:
    func: Format2DecodeMomentumInferMeta
  kernel:
    func: decode_momentum
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, clip_factor, skip_update, master_param_out
  inplace: (param -> param_out), (velocity -> velocity_out), (step -> step_out),
    (master_param -> master_param_out)

- op: decode_adamw_
  args: (Tensor[] param, Tensor packets, Tensor learning_rate, Tensor[] moment1, Tensor[] moment2,
    Tensor[] beta1_pow, Tensor[] beta2_pow, Tensor[] step, Tensor[] master_param, Tensor side_info,
    Tensor clip_factor, Tensor true_norm, Tensor decoded_norm, Tensor skip_update, int64_t bits,
    int64_t[] first_slot, double beta1=0.9, double beta2=0.999, double epsilon=1e-8,
    double lr_scale=1.0, double weight_decay=0.0, int64_t sources=1, bool reduced=false,
    int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t seed=0)
  output: Tensor[](param_out){param.size()}, Tensor[](moment1_out){param.size()},
    Tensor[](moment2_out){param.size()}, Tensor[](beta1_pow_out){param.size()},
    Tensor[](beta2_pow_out){param.size()}, Tensor[](step_out){param.size()},
    Tensor[](master_param_out){param.size()}
  infer_meta:
    func: Format2DecodeAdamwInferMeta
  kernel:
    func: decode_adamw
    data_type: param
  data_transform:
    support_trans_dtype: learning_rate
  optional: master_param, side_info, clip_factor, true_norm, decoded_norm, skip_update,
    master_param_out
  inplace: (param -> param_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (beta1_pow -> beta1_pow_out), (beta2_pow -> beta2_pow_out), (step -> step_out),
    (master_param -> master_param_out)

- op: reduce_adam_
  args: (Tensor received, Tensor[] moment1, Tensor[] moment2, Tensor[] residual, Tensor[] step,
    Tensor packets, Tensor side_info, Tensor clip_factor, Tensor true_norm, Tensor decoded_norm,
    Tensor skip_update, int64_t bits, int64_t[] first_slot, int64_t[] numel, int64_t first_shard,
    int64_t world_size, double beta1=0.9, double beta2=0.999, double epsilon=1e-8,
    int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t seed=0)
  output: Tensor(packets_out), Tensor[](moment1_out){step.size()},
    Tensor[](moment2_out){step.size()}, Tensor[](residual_out){step.size()}
  infer_meta:
    func: Format2ReduceAdamInferMeta
  kernel:
    func: reduce_adam
  optional: residual, side_info, clip_factor, true_norm, decoded_norm, skip_update, residual_out
  inplace: (packets -> packets_out), (moment1 -> moment1_out), (moment2 -> moment2_out),
    (residual -> residual_out)
