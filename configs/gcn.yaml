# The GCN of Saeidi et al. (2022): nine tsfresh statistics and a node embedding for each region.
# docs/models.md says which settings are the paper's and which are ours.
seed_everything: 0
data:
  source: simulated
  batch_size: 64
  epoch_size: 1024
  cached_windows: 4  # 0.8 MB per sample at 360 regions
  features:
    connectivity: fisher_z
    edges:
      keep: nearest  # no region is isolated, and the degree does not grow with the atlas
      nearest: 3
      negative: drop
    rows: false
    statistics: auto
    embedding:
      method: netmf
      dimensions: 128  # mean pooling knows a region only by its features; 32 cannot separate 360
model:
  class_path: Classifier
  init_args:
    network:
      class_path: GCN
      init_args:
        width: 92
        depth: 3
        dropout: 0.65
        convolution: kipf
    optimizer:
      lr: 0.001
      weight_decay: 0.0
      schedule: plateau
      plateau_patience: 10
early_stopping:
  monitor: loss
  patience: null
trainer:
  max_epochs: 100
