# A baseline for measurements: connectome-based predictive modelling (Shen et al. 2017).
seed_everything: 0
data:
  source: simulated
  simulation:
    design: trait
  window: longest
  window_step: 0.5
  features:
    connectivity: fisher_z
model:
  class_path: ConnectomeRegressor
  init_args:
    network:
      class_path: LinearNetwork
