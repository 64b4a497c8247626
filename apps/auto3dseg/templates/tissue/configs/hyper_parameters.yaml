# Filled in from the data when the algo is generated.
bundle_root: null
data_file_base_dir: null
data_list_file_path: null
output_classes: null
fold: 0

ckpt_path: $@bundle_root + '/model'
mlflow_tracking_uri: $@ckpt_path + '/mlruns/'
mlflow_experiment_name: Auto3DSeg

num_epochs: 12
learning_rate: 0.01
learning_rate_decay: 0.98 # each epoch
backend: nccl # gloo also joins workers that have no GPUs

network:
  _target_: SegResNet
  in_channels: 1
  out_channels: "@output_classes"
  init_filters: 8
  blocks_down: [1, 1]
  blocks_up: [1]

optimizer:
  _target_: torch.optim.AdamW
  lr: "@learning_rate"

# Starting from a checkpoint, with the settings of the stock segresnet template.
pretrained_ckpt_name: null
start_epoch: 0
best_metric: -1
finetune:
  enabled: false
  ckpt_name: $@ckpt_path + '/model.pt'
