# The GCN paper's search. It names the three settings and its choice; the values tried are ours.
study:
  title: Hyperparameters of the GCN
  design: search
  base: [--config=gcn, --data.split.val_from_fold=0.6]
  grid:
    model.optimizer.lr: [0.0001, 0.001, 0.01]
    model.optimizer.weight_decay: [0.0, 0.01]
    model.network.dropout: [0.2, 0.5, 0.65]
