# What pretraining and the graph bias add to gcjepa_series, with few labels and with all.
# Without a validation set, no other subject's labels select an epoch.
study:
  title: Pretraining and graph bias on time courses
  seeds: 3
  base: [--data.split.val=0]
  variants:
    pretrained: [--config=gcjepa_series]
    not pretrained: [--config=gcjepa_series, --pretrain.pretext=null]
    no bias: [--config=gcjepa_series, --pretrain.pretext=null, --model.network.graph_bias=false]
    shuffled graph: [--config=gcjepa_series, --pretrain.pretext=null, --data.features.shuffle_graph=true]
    recommended: [--config=recommended]
  grid:
    data.split.label_share: [0.0625, 1.0]
  contrasts:
    pretraining: {pretrained: 1, not pretrained: -1}
    pretrained over recommended: {pretrained: 1, recommended: -1}
    graph bias: {not pretrained: 1, no bias: -1}
    the true graph over a shuffled one: {not pretrained: 1, shuffled graph: -1}
