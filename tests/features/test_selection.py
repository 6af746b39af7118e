import numpy as np
import pytest
import torch
from scipy.stats import false_discovery_control, mannwhitneyu

from brain_decoding.errors import InputError
from brain_decoding.features.selection import select_relevant


@pytest.mark.parametrize("class_count", [2, 3])
def test_selection_matches_one_vs_rest_benjamini_yekutieli(class_count):
    labels = np.arange(120) % class_count
    features = np.random.default_rng(0).standard_normal((120, 24))
    features += np.linspace(0, 1.2, 24) * (labels[:, None] == np.arange(24) % class_count)
    expected = np.zeros(24, dtype=bool)
    for label in range(class_count):
        p_values = mannwhitneyu(features[labels == label], features[labels != label]).pvalue
        expected |= false_discovery_control(p_values, method="by") <= 0.05
    assert 0 < expected.sum() < 24
    actual = select_relevant(torch.from_numpy(features), torch.from_numpy(labels), 0.05)
    assert actual.tolist() == expected.tolist()


def test_constant_columns_are_not_selected():
    labels = torch.arange(60) % 3
    features = torch.stack([torch.ones(60), (labels == 1).float()], dim=1)
    assert select_relevant(features, labels).tolist() == [False, True]
    assert select_relevant(features[:, :1], labels).tolist() == [False]


def test_single_class_or_invalid_fdr_raises():
    with pytest.raises(InputError, match="two classes"):
        select_relevant(torch.eye(4), torch.zeros(4))
    with pytest.raises(InputError, match="false discovery rate is 5"):
        select_relevant(torch.eye(4), torch.arange(4), 5)
