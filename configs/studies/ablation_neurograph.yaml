# The ablation on NeuroGraph: on the benchmark's own split, and on a subject-disjoint one.
study:
  title: Graph bias by pretraining, on NeuroGraph
  cross_validate: false
  seeds: 3
  base: [--config=gcjepa, --data.source=neurograph:HCPTask]
  grid:
    data.split.by: [benchmark, subject]
  variants:
    Graph-only: [--pretrain.pretext=null]
    neither: [--pretrain.pretext=null, --model.network.graph_bias=false]
    GC-JEPA: []
    JEPA-only: [--model.network.graph_bias=false]
    masked GC-JEPA: [--pretrain.pretext=masked]
    masked JEPA-only: [--pretrain.pretext=masked, --model.network.graph_bias=false]
    shuffled graph: [--pretrain.pretext=null, --data.features.shuffle_graph=true]
