import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from brain_decoding.core.batch import Batch
from brain_decoding.data.config import DataConfig
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.modules.jepa import MaskedPretext, compute_latent_spread
from brain_decoding.modules.linear import LinearClassifier
from brain_decoding.modules.optimizers import OptimizerConfig, compute_cosine_schedule
from brain_decoding.modules.pretext_tasks import PRETEXT_TASKS
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.modules.sample_metrics import SampleMetrics
from brain_decoding.modules.solved import SolvedClassifier
from brain_decoding.networks.linear import LinearNetwork
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples


def fit_module(module, data, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", **quiet, **options)
    trainer.fit(module, data)
    return trainer


def create_transformer(region_count):
    torch.manual_seed(0)
    return GraphTransformer(
        regions=region_count, features=region_count, classes=7, width=32, depth=1
    )


@pytest.mark.filterwarnings("ignore:y_pred contains", "ignore:.*ill-defined")
@pytest.mark.parametrize(("class_count", "present_count"), [(2, 2), (5, 5), (5, 3)])
def test_sample_metrics_match_scikit_learn(class_count, present_count):
    torch.manual_seed(0)
    targets = torch.randint(present_count, (90,))
    probabilities = (
        (torch.randn(90, class_count) + torch.eye(class_count)[targets]).double().softmax(1)
    )
    pair = targets, probabilities.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(*pair),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
        **{f"f1_{a}": metrics.f1_score(*pair, average=a) for a in ("macro", "micro", "weighted")},
        "mcc": metrics.matthews_corrcoef(*pair),
        "precision": metrics.precision_score(*pair, average="macro"),
        "recall": metrics.recall_score(*pair, average="macro"),
        "loss": metrics.log_loss(targets, probabilities, labels=range(class_count)),
        "auroc": np.mean(
            [metrics.roc_auc_score(targets == k, probabilities[:, k]) for k in range(present_count)]
        ),
    }
    # Two windows per sample, whose logits average to the sample's; one sample spans both batches.
    noise = torch.randn_like(probabilities)
    logits = (probabilities.log()[:, None] + torch.stack([noise, -noise], dim=1)).flatten(0, 1)
    sample_metrics = SampleMetrics()
    for windows in torch.arange(180).split(101):
        sample_metrics.update(logits[windows], Batch({}, targets[windows // 2], windows // 2))
    assert sample_metrics.compute() == pytest.approx(expected, abs=1e-5)


def test_latent_spread_is_zero_for_identical_and_one_for_isotropic_latents():
    isotropic = torch.nn.functional.normalize(torch.randn(2000, 5, 16), dim=-1)
    assert compute_latent_spread(isotropic.mean(0)) > 0.99
    assert compute_latent_spread(isotropic[:1].mean(0)) < 0.001


def test_cosine_schedule_warms_up_and_decays_to_zero():
    factors = [compute_cosine_schedule(step, 100, 0.1) for step in (0, 9, 55, 100, 500)]
    assert factors == pytest.approx([0.1, 1, 0.5, 0, 0])


def test_masked_prediction_is_independent_of_masked_regions():
    pretext = MaskedPretext(create_transformer(8), PretrainConfig()).eval()
    visible, masked = torch.tensor([[7, 0, 1, 4, 6]]), torch.tensor([[2, 5, 3]])

    def predict_latents(series):
        inputs = FeaturePipeline(FeatureConfig(), "series")(series)
        return pretext.predict_masked(*inputs.values(), visible, masked)

    series = torch.randn(1, 40, 8)
    changed_masked, changed_visible = series.clone(), series.clone()
    changed_masked[..., masked[0]] = torch.randn(1, 40, 3)
    changed_visible[..., 4] = torch.randn(1, 40)
    assert torch.equal(predict_latents(changed_masked), predict_latents(series))
    assert not torch.equal(predict_latents(changed_visible), predict_latents(series))


def test_target_encoder_is_exponential_moving_average():
    pretext = MaskedPretext(create_transformer(8), PretrainConfig(momentum=0.9))
    before = pretext.encoder.project.weight.detach().clone()
    fit_module(
        pretext, BrainDataModule(simulation=SimulationConfig(subjects=4, regions=8)), max_steps=1
    )
    after = pretext.encoder.project.weight
    assert not torch.equal(after, before)
    torch.testing.assert_close(pretext.target_encoder.project.weight, 0.9 * before + 0.1 * after)


@pytest.mark.parametrize(("name", "baseline_loss"), [("connectivity", 0.04), ("masked", 0.9)])
def test_pretext_tasks_converge_without_collapse(name, baseline_loss):
    network = create_transformer(14)
    head = network.head.weight.detach().clone()
    data = BrainDataModule(simulation=SimulationConfig(regions=14), epoch_size=2048)
    pretext = PRETEXT_TASKS[name](
        network, PretrainConfig(optimizer=OptimizerConfig(lr=0.005), pairs=32)
    )
    logged = fit_module(pretext, data, max_epochs=4).callback_metrics
    assert logged["pretrain/val/loss"] < baseline_loss
    assert logged["pretrain/val/latent_spread"] > 0.1
    assert torch.equal(network.head.weight, head)


@pytest.mark.parametrize(("region_count", "class_count"), [(6, 3), (30, 2), (30, 4)])
def test_linear_classifier_matches_scikit_learn_logistic_regression(region_count, class_count):
    simulation = SimulationConfig(subjects=10, regions=region_count, tasks=class_count, frames=60)
    data = BrainDataModule(simulation=simulation, window="whole", batch_size=100)
    network = LinearNetwork(regions=region_count, features=region_count, classes=class_count)
    fit_module(LinearClassifier(network, strengths=(3.0,)), data, max_epochs=1)

    train_batch, test_batch = (
        next(data.graphs(split).iter_batches(100)) for split in ("train", "test")
    )
    train_features, test_features = (
        network.extract_features(*b.inputs.values()).double().numpy()
        for b in (train_batch, test_batch)
    )
    scale = np.sqrt(train_features.var(axis=0).sum())
    reference = LogisticRegression(alpha=1 / 3, tol=1e-8).fit(
        train_features / scale, train_batch.targets
    )
    actual = network(*test_batch.inputs.values()).softmax(1).detach()
    np.testing.assert_allclose(actual, reference.predict_proba(test_features / scale), atol=2e-3)


def test_solver_receives_families_as_tuning_groups():
    class GroupRecorder(SolvedClassifier):
        def solve(self, dataset, groups, batch_size):
            self.groups = groups

    samples = simulate_samples(SimulationConfig(subjects=12, regions=4, tasks=2, frames=20))
    families = np.unique(samples.get_column("subject"), return_inverse=True)[1] % 6
    samples = samples.with_columns(family=families.astype(str))
    module = GroupRecorder(LinearNetwork(regions=4, features=4, classes=2))
    fit_module(module, BrainDataModule.from_config(DataConfig(), samples), max_epochs=1)
    assert module.groups.tolist() == families.tolist()
