# What the papers' protocol adds to the GCN's score, on the data and on noise of the same lengths.
study:
  title: The papers' protocol and ours
  base: [--config=gcn, --data.split.folds=5]
  variants:
    ours: []
    papers': [--config=protocols/paper]
    ours on noise: [--data.control.kind=noise]
    papers' on noise: [--config=protocols/paper, --data.control.kind=noise]
