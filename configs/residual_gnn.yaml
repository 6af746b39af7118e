# NeuroGraph's residual GNN (Said et al. 2023): graph convolutions beside an MLP on the correlations.
# docs/rivals.md says which settings are the authors' and which are ours.
seed_everything: 0
data:
  source: simulated
  batch_size: 16
  epoch_size: 1024
  features:
    edges:
      keep: share
      share: 0.05
      negative: drop
      weighted: false
model:
  class_path: Classifier
  init_args:
    network:
      class_path: ResidualGNN
      init_args:
        width: 32
        depth: 3
        hidden: 64
        dropout: 0.5
    optimizer:
      lr: 0.001
early_stopping:
  monitor: accuracy
  patience: 15
trainer:
  max_epochs: 25
