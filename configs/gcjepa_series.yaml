# GC-JEPA on time courses: each region's token holds 16 s of its signal, and pretraining uses every
# frame of every training run. docs/series.md describes it.
seed_everything: 0
data:
  source: simulated
  window: response
  window_step: 0.5
  batch_size: 64
  epoch_size: 1024
model:
  class_path: Classifier
  init_args:
    network:
      class_path: SeriesTransformer
    optimizer:
      lr: 0.002
      weight_decay: 0.3
      warmup: 0.1
      encoder_speed: 0.15
    label_smoothing: 0.1
pretrain:
  pretext: series
  max_epochs: 20
  momentum: 0.9995
  hidden_share: 0.1
  optimizer:
    lr: 0.004
    weight_decay: 0.1
early_stopping:
  monitor: loss
  patience: null
trainer:
  max_epochs: 40
