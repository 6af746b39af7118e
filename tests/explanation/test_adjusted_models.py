"""With `data.adjust_for`, regions that only a covariate drives get no importance."""

import numpy as np
import pandas as pd
import pytest
from planted import SOURCE, train_model
from planted_trait import CONFOUNDED, FALLING, RISING, write_planted_trait

from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.compose import compose_explanation_report


@pytest.mark.parametrize(("model", "has_classes"), [("recommended", False), ("linear", True)])
def test_regions_of_a_covariate_are_important_only_without_adjustment(
    model, has_classes, working_directory
):
    write_planted_trait(working_directory / "data", 160, frame_count=80, age_weight=1.5)
    if has_classes:
        table = pd.read_csv(SOURCE)
        table.assign(label=np.where(table["label"] > 100, "high", "low")).to_csv(
            SOURCE, index=False
        )
    ratios = []
    for options in ([], ["--data.adjust_for=age"]):
        predictor, samples = train_model(model, None, ["--data.split.test=0.5", *options])
        result = explain_model(predictor, samples, AttributionConfig())
        importance = result.maps.regions[0]
        ratios.append(importance[CONFOUNDED].mean() / importance[[*RISING, *FALLING]].mean())
    assert ratios[0] > 1
    assert abs(ratios[1]) < 0.2
    assert set(np.argsort(-importance)[:8]) == {*RISING, *FALLING}
    np.testing.assert_allclose(
        result.removals[0].top.outputs, result.predictions.outputs, atol=1e-3
    )
    if not has_classes:  # the removal check scores what age leaves of the label
        ages, scored = samples.get_column("age").astype(float), result.removals[0].top
        assert np.corrcoef(ages[scored.sample_indices], result.predictions.targets)[0, 1] > 0.7
        assert abs(np.corrcoef(ages[scored.sample_indices], scored.targets)[0, 1]) < 0.35
    anatomy = Anatomy.from_space(samples.space)
    report = compose_explanation_report("", PooledExplanation([result]), anatomy, [""])
    assert "The model is adjusted: age" in str(report.findings)
