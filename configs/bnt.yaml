# The Brain Network Transformer (Kan et al. 2022), on correlation rows.
# docs/rivals.md says which settings are the authors' and which are ours.
seed_everything: 0
data:
  source: simulated
  batch_size: 16
  epoch_size: 1024
model:
  class_path: Classifier
  init_args:
    network:
      class_path: BrainNetworkTransformer
      init_args:
        depth: 2
        heads: 4
        feed_forward: 1024
        dropout: 0.1
        clusters: 100
    optimizer:
      lr: 0.0005
    mixup: 1.0
early_stopping:
  monitor: accuracy
  patience: 15
trainer:
  max_epochs: 25
