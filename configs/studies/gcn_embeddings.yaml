# The GCN paper's Table 2 and Figure 2: five folds, each held-out fifth cut 60:40.
study:
  title: Node embeddings by batch size
  base: [--config=gcn, --data.split.val_from_fold=0.6]
  grid:
    data.features.embedding.method: [netmf, randne, node2vec, walklets]
    data.batch_size: [16, 32, 48, 64]
