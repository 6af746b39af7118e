# GC-JEPA: pretrain the graph-conditioned transformer without labels, then fine-tune it.
# docs/models.md says which settings are the thesis's and which are ours.
seed_everything: 0
data:
  source: simulated
  batch_size: 32
  epoch_size: 1024
model:
  class_path: Classifier
  init_args:
    network:
      class_path: GraphTransformer
      init_args:
        width: 128
        depth: 4
        heads: 4
        feed_forward: 512
        dropout: 0.1
    optimizer:
      lr: 0.001
    mixup: 0.4
pretrain:
  pretext: connectivity
  max_epochs: 5
early_stopping:
  monitor: accuracy
  patience: 15
trainer:
  max_epochs: 25
