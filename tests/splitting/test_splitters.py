import numpy as np
import pytest
import sklearn
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from brain_decoding.splitting.splitters import StratifiedGroupFolds, create_group_kfold_indices
from brain_decoding.splitting.stratification import assign_stratified_tuning_folds

GROUPS = np.arange(72) % 24
LABELS = GROUPS % 2


def test_folds_are_stratified_and_test_each_group_once():
    tests = [test for _, test in StratifiedGroupFolds(4).split(GROUPS, LABELS, GROUPS)]
    assert sorted(group for test in tests for group in set(GROUPS[test])) == list(range(24))
    assert [np.bincount(LABELS[test]).tolist() for test in tests] == [[9, 9]] * 4


@pytest.mark.parametrize("uses_routing", [False, True])
def test_cross_val_score_does_not_leak_group_identity(uses_routing):
    # The only feature identifies the group, and adjacent groups have opposite labels.
    arguments = KNeighborsClassifier(1), GROUPS[:, None], LABELS.tolist()
    groups = {"groups": [f"group {group}" for group in GROUPS]}
    with sklearn.config_context(enable_metadata_routing=uses_routing):
        options = {"params": groups} if uses_routing else groups
        scores = cross_val_score(*arguments, cv=StratifiedGroupFolds(4), **options)
    assert len(scores) == 4
    assert scores.mean() < 0.5
    assert cross_val_score(*arguments, cv=KFold(3)).mean() == 1


@pytest.mark.parametrize("groups", [None, GROUPS % 3])
def test_fewer_groups_than_folds_raises(groups):
    with pytest.raises(ValueError, match="n_splits=4"):
        list(StratifiedGroupFolds(4).split(GROUPS, LABELS, groups))


@pytest.mark.parametrize("fold_count", [5, 30])
def test_tuning_folds_test_each_group_once(fold_count):
    folds = assign_stratified_tuning_folds(GROUPS, LABELS, fold_count)
    for tests in (
        [folds == fold for fold in set(folds)],
        [test for _, test in create_group_kfold_indices(GROUPS, fold_count)],
    ):
        assert len(tests) == min(fold_count, 24)
        assert sorted(group for test in tests for group in set(GROUPS[test])) == list(range(24))
