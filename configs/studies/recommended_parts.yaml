# Ablation of the recommended model: each variant lacks one component.
study:
  title: Ablation of the recommended model
  base: [--config=recommended]
  variants:
    whole: []
    no spectrum: [--data.features.spectrum=false]
    unwhitened spectrum: [--data.features.whitening.spectrum=0]
    Pearson connectivity: [--data.features.connectivity=fisher_z]
    tangent connectivity: [--data.features.connectivity=tangent]
    unwhitened covariance: [--data.features.whitening.covariance=0]
    no amplitudes: [--data.features.whitening.amplitude=0]
    no focus: [--model.focus=false]
    one scale for all classes: [--model.calibrated=false]
    not blind to length: [--data.features.length_blind=false]
  contrasts:
    spectrum: {whole: 1, no spectrum: -1}
    log-covariance over Pearson: {whole: 1, Pearson connectivity: -1}
    log-covariance over tangent: {whole: 1, tangent connectivity: -1}
