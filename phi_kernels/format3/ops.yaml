# The ops that programs saved in format 3 call, where ops.yaml no longer has them in this form.

- op: decode_
  args: (Tensor packets, Tensor[] grad, Tensor[] step, Tensor decoded_norm, Tensor token_squares,
    Tensor workspace, Tensor side_info, Tensor skip_update, int64_t bits, int64_t[] first_slot,
    int64_t[] numel, int64_t first_shard, int64_t world_size, int64_t sources=1, bool reduced=false,
    int64_t[] index={}, int64_t[] columns={}, int64_t[] unit_offset={}, int64_t[] first_token={},
    int64_t seed=0, double keep=0.0)
  output: Tensor[](grad_out){step.size()}, Tensor[](step_out){step.size()},
    Tensor(decoded_norm_out), Tensor(token_squares_out), Tensor(workspace_out)
  infer_meta:
    func: Format3DecodeInferMeta
  kernel:
    func: decode
  optional: grad, decoded_norm, token_squares, workspace, side_info, skip_update, grad_out,
    decoded_norm_out, token_squares_out, workspace_out
  inplace: (grad -> grad_out), (step -> step_out), (decoded_norm -> decoded_norm_out),
    (token_squares -> token_squares_out), (workspace -> workspace_out)
