# The model to start with: a calibrated ensemble of activation, log-covariance and spectra.
# It tunes itself on the training subjects. docs/models.md says how.
seed_everything: 0
data:
  source: simulated
  window: longest
  window_step: 0.5
  refit: true
  features:
    connectivity: log_covariance
    spectrum: true
    activation: auto
model:
  class_path: RidgeClassifier
  init_args:
    network:
      class_path: RegionReadout
