# The sweep over embedding dimensions that the GCN paper leaves open.
study:
  title: Embedding dimensions
  base: [--config=gcn, --data.split.val_from_fold=0.6]
  grid:
    data.features.embedding.method: [netmf, randne, node2vec, walklets]
    data.features.embedding.dimensions: [8, 16, 32, 64, 128]
