# The thesis's label efficiency. Subsets of subjects are nested, and share one pretraining a fold.
study:
  title: Label efficiency
  seeds: 3
  base: [--config=gcjepa]
  variants:
    Graph-only: [--pretrain.pretext=null]
    GC-JEPA: []
    masked GC-JEPA: [--pretrain.pretext=masked]
  grid:
    data.split.label_share: [0.1, 0.25, 0.5, 1.0]
