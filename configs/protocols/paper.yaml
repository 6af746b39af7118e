# Both papers' protocol, to add after a model's config: whole runs, and a split of scans, not of
# subjects. Run length and subject identity then inflate the scores; every output says so.
data:
  window: whole
  split:
    by: scan
    folds: 5  # not a manifest's fold column, which may keep subjects apart
