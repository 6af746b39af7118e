# The activation baseline: L2 logistic regression on each region's or voxel's response.
seed_everything: 0
data:
  source: simulated
  window: longest
  window_step: 0.5
  features:
    rows: false
    activation: true
model:
  class_path: LinearClassifier
  init_args:
    strengths: [0.1, 1, 10, 100, 1000]
    folds: 3
    network:
      class_path: RegionReadout
