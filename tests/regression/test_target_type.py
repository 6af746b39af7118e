"""A measurement never becomes classes unasked."""

import numpy as np
import pytest
from support.files import simulate_small_cohort

from brain_decoding.core.targets import RegressionSpec
from brain_decoding.errors import InputError
from brain_decoding.readers.targets import apply_target_type

AGES = [22, 25, 25, 26, 27, 28, 29, 30, 31, 33, 34, 36]


@pytest.fixture(scope="module")
def resolve_labels():
    samples = simulate_small_cohort(subjects=20)

    def resolve(labels, target_type="auto"):
        column = np.resize(np.array(labels, str), len(samples))
        return apply_target_type(samples.with_columns(label=column), target_type)

    return resolve


@pytest.mark.parametrize(
    ("labels", "is_regression"),
    [
        (["rest", "motor"], False),
        (["1.0", "2.0"], False),
        ([-1, 1], False),
        (["0.5", "rest", "motor"], False),
        (range(20), False),
        (["0back", "2back"], False),
        (["0.5Hz", "2Hz"], False),
        (["10.67", "12", ""], True),
        (["10,5", "-3,25", "NA"], True),
        (["1e-3", "2e-3"], True),
    ],
)
def test_auto_resolves_the_type(resolve_labels, labels, is_regression):
    assert resolve_labels(list(labels)).is_regression == is_regression


@pytest.mark.parametrize("labels", [AGES, [*range(1, 13), *[6] * 20]])
def test_many_whole_numbers_need_the_option(resolve_labels, labels):
    with pytest.raises(InputError, match=r"distinct whole numbers .*`data.target_type`"):
        resolve_labels(labels)
    assert resolve_labels(labels, "regression").is_regression
    assert not resolve_labels(labels, "classification").is_regression


@pytest.mark.parametrize("cell", [">89", "unknown", "inf"])
@pytest.mark.parametrize("numbers", [AGES, [1.5, 2.5, 3.5]])
def test_text_among_measurements_is_refused_by_sample(resolve_labels, numbers, cell):
    with pytest.raises(InputError, match=f"the label of simulated.* is '{cell}'"):
        resolve_labels([*numbers, cell])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([f"0{age}Y" for age in AGES], "is '022Y'"),
        (["13.5", "2024-05-10 00:00:00", "2024-05-11 00:00:00"], "is '2024-05-10"),
        (["950", "1,250", "870"], "may separate thousands"),
    ],
)
def test_numbers_with_units_dates_or_separators_are_refused(resolve_labels, labels, expected):
    with pytest.raises(InputError, match=expected):
        resolve_labels(labels)


def test_missing_codes_and_decimal_commas_are_parsed(resolve_labels):
    samples = resolve_labels(["1,5", "-9999", "NA", "\u22122.25"])
    expected = [1.5, np.nan, np.nan, -2.25]
    np.testing.assert_array_equal(RegressionSpec().encode(samples.labels)[:4], expected)


def test_strata_are_quantile_bins_of_the_given_samples_alone(resolve_labels):
    values = np.random.default_rng(0).permutation(60) + 0.5
    strata = resolve_labels(values).get_strata(np.arange(40))
    expected = values[:40].argsort().argsort() // 10
    assert len(set(strata)) == len(set(zip(strata, expected, strict=True))) == 4
    values[40:] = -100
    np.testing.assert_array_equal(resolve_labels(values).get_strata(np.arange(40)), strata)
