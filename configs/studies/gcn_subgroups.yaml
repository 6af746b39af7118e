# The GCN paper's Tables 3 and 4 and Figure 5. For a numeric column, split at its median, pass
# --study.column. The two tests use the base config; --study.grid '{}' runs little but those.
study:
  title: Decoding in two groups of subjects
  design: subgroups
  column: sex
  repeats: 35
  base: [--config=gcn]
  grid:
    data.features.embedding.method: [netmf, randne, node2vec, walklets]
    data.batch_size: [16, 32, 48, 64]
