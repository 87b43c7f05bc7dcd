Global:
  checkpoints: null
  pretrained_model: null
  output_dir: output
  device: cpu
  seed: 1
  epochs: 2
  save_interval: 1
  eval_during_train: true
  eval_interval: 100
  print_batch_step: 20
  use_visualdl: false

Arch:
  name: ResNet8
  class_num: 10

Loss:
  Train:
    - CELoss: {weight: 1.0}

Optimizer:
  name: Momentum
  momentum: 0.9
  lr: {name: Cosine, learning_rate: 0.1}
  regularizer: {name: L2, coeff: 0.0005}

DataLoader:
  Train:
    dataset:
      name: ImageNetDataset
      image_root: images
      cls_label_path: images/train.txt
      transform_ops: &transforms
        - DecodeImage: {to_rgb: true, channel_first: false}
        - NormalizeImage: {scale: 1.0/255.0, mean: [0.3, 0.3, 0.3], std: [0.35, 0.35, 0.35], order: ""}
    sampler: {name: DistributedBatchSampler, batch_size: 64, drop_last: true, shuffle: true}
    loader: {num_workers: 0, use_shared_memory: false}
  Eval:
    dataset:
      name: ImageNetDataset
      image_root: images
      cls_label_path: images/test.txt
      transform_ops: *transforms
    sampler: {name: DistributedBatchSampler, batch_size: 250, drop_last: false, shuffle: false}
    loader: {num_workers: 0, use_shared_memory: false}
