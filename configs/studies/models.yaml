# Every shipped model beside the linear baselines, on the same folds.
study:
  title: All models beside the linear baselines
  seeds: 3
  variants:
    recommended: [--config=recommended]
    gcjepa: [--config=gcjepa]
    gcjepa_series: [--config=gcjepa_series]
    transformer: [--config=transformer]
    gcn: [--config=gcn]
    residual_gnn: [--config=residual_gnn]
    bnt: [--config=bnt]
    bolt: [--config=bolt]
    linear, Pearson: [--config=linear, --data.features.connectivity=fisher_z]
    linear, tangent: [--config=linear]
