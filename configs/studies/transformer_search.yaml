# Tune the transformer with Optuna, within the training subjects of each fold.
study:
  title: Hyperparameters of the transformer
  design: optuna
  base: [--config=transformer]
  trials: 30
  space:
    model.optimizer.lr: {low: 0.0001, high: 0.01, log: true}
    model.optimizer.weight_decay: {low: 0.001, high: 0.3, log: true}
    model.network.dropout: {low: 0.0, high: 0.5}
    model.network.depth: {low: 1, high: 4}
    model.mixup: [0.0, 0.4]
    data.features.connectivity: [pearson, tangent]
