# BolT (Bedel et al. 2023): a transformer over frames, with fused-window attention. It needs series.
# docs/rivals.md says which settings are the authors' and which are ours.
seed_everything: 0
data:
  source: simulated
  batch_size: 32
  epoch_size: 1024
model:
  class_path: Classifier
  init_args:
    network:
      class_path: BolT
      init_args:
        depth: 4
        heads: 36
        head_width: 20
        window: 20
        stride: 8
        fringe_coefficient: 2
        dropout: 0.1
        cross_window_weight: 1.0
    optimizer:
      lr: 0.001
      weight_decay: 0.0
early_stopping:
  monitor: accuracy
  patience: 15
trainer:
  max_epochs: 20
