# The thesis's comparison, completed: graph bias by pretraining, both pretexts, a shuffled graph.
study:
  title: Graph bias by pretraining
  seeds: 3
  base: [--config=gcjepa]
  variants:
    Graph-only: [--pretrain.pretext=null]
    neither: [--pretrain.pretext=null, --model.network.graph_bias=false]
    GC-JEPA: []
    JEPA-only: [--model.network.graph_bias=false]
    masked GC-JEPA: [--pretrain.pretext=masked]
    masked JEPA-only: [--pretrain.pretext=masked, --model.network.graph_bias=false]
    shuffled graph: [--pretrain.pretext=null, --data.features.shuffle_graph=true]
  contrasts:
    graph bias: {Graph-only: 0.5, GC-JEPA: 0.5, neither: -0.5, JEPA-only: -0.5}
    pretraining: {GC-JEPA: 0.5, JEPA-only: 0.5, Graph-only: -0.5, neither: -0.5}
    their interaction: {GC-JEPA: 1, neither: 1, Graph-only: -1, JEPA-only: -1}
    masked pretraining: {masked GC-JEPA: 0.5, masked JEPA-only: 0.5, Graph-only: -0.5, neither: -0.5}
    the true graph over a shuffled one: {Graph-only: 1, shuffled graph: -1}
