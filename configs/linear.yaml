# The linear baseline: L2 logistic regression on tangent-space connectivity.
# For Pearson features, add --data.features.connectivity fisher_z.
seed_everything: 0
data:
  source: simulated
  window: longest
  window_step: 0.5
  features:
    connectivity: tangent
model:
  class_path: LinearClassifier
  init_args:
    network:
      class_path: LinearNetwork
