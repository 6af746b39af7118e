import json
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.commands import run_command, start_forked, wait_for_exit
from support.files import read_table, write_dataset
from support.searches import create_search_settings

from brain_decoding.parsing.config_files import find_config
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.studies.config import StudyConfig
from brain_decoding.studies.nested_search import NestedSearch
from brain_decoding.studies.runner import Job
from brain_decoding.studies.search_space import Range, Sampler, SearchSpace, parse_dimensions
from brain_decoding.studies.trial_jobs import create_trial_jobs

SETTINGS = create_search_settings(
    "EpochLogger",
    trials=4,
    random_trials=2,
    space={
        "model.optimizer.lr": {"low": "1e-4", "high": 0.1, "log": True},
        "model.network.width": {"low": 4, "high": 16, "step": 4},
        "data.features.connectivity": ["tangent", "pearson"],
    },
)
COMMAND = "study", "--config=search.yaml", "--data.source=data/scans.csv", "--output=out"
SINGLE_SPLIT = "--study.cross_validate=false"


def write_inputs():
    table = read_table(manifest := write_dataset(Path("data"), subjects=12))
    table.assign(fold=table["subject"].astype(int) % 2).to_csv(manifest, index=False)
    Path("search.yaml").write_text(yaml.safe_dump(SETTINGS))


def read_output(name, root=Path()):
    return read_table(root / "out" / "tables" / f"{name}.csv").drop(columns=["data", "protocol"])


def read_epoch_log(root=Path()):
    return (root / "epochs.log").read_text().splitlines()


def assert_same_outputs(expected_directory):
    paths = [
        *(expected_directory / "out/tables").iterdir(),
        expected_directory / "out/predictions.csv",
    ]
    assert len(paths) > 5
    for path in paths:
        assert path.relative_to(expected_directory).read_text() == path.read_text(), path.name


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    """The working directory of an uninterrupted search with one worker. Read-only."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("search"))
        patch.setenv("EPOCH_LOG", str(root / "epochs.log"))
        write_inputs()
        run_command(*COMMAND)
    return root


@pytest.fixture
def search_inputs(working_directory, monkeypatch):
    monkeypatch.setenv("EPOCH_LOG", str(working_directory / "epochs.log"))
    write_inputs()


def test_best_trial_of_each_fold_is_tested_once_and_pooled(finished_directory):
    trials, runs = (read_output(name, finished_directory) for name in ("trials", "runs"))
    assert Counter(trials["held_out_fold"]) == {"0": 4, "1": 4, "none": 4}
    best = trials.loc[trials["inner_loss"].astype(float).groupby(trials["held_out_fold"]).idxmin()]
    assert best.index.tolist() == trials.index[trials["chosen"] == "True"].tolist()
    output = finished_directory / "out"
    assert runs["fold"].tolist() == ["0", "1"]
    paths = [
        *(output / logs / "config.yaml" for logs in runs["folder"]),
        output / "best_config.json",
    ]
    for path, (_, trial) in zip(paths, best.iterrows(), strict=True):
        config = yaml.safe_load(path.read_text())
        model, connectivity = (
            config["model"]["init_args"],
            config["data"]["features"]["connectivity"],
        )
        assert float(model["optimizer"]["lr"]) == float(trial["model.optimizer.lr"])
        assert model["network"]["init_args"]["width"] == int(trial["model.network.width"])
        assert connectivity == trial["data.features.connectivity"]
    expected_paths = read_table(finished_directory / "data/scans.csv")["path"]
    assert read_table(output / "predictions.csv")["path"].tolist() == expected_paths.tolist()
    assert len(list(output.rglob("*.ckpt"))) == 2


def test_best_config_fits_a_final_model_on_all_subjects(finished_directory, search_inputs):
    run_command("fit", "--config", finished_directory / "out/best_config.json")
    splits = read_table("logs/best_config/version_0/split.csv")["split"]
    assert set(splits) == {"train", "val"}
    config = yaml.safe_load(Path("logs/best_config/version_0/config.yaml").read_text())
    expected = read_output("chosen_settings", finished_directory)["model.optimizer.lr"].iloc[-1]
    assert config["model"]["init_args"]["optimizer"]["lr"] == float(expected)


def test_trials_are_independent_of_test_labels_and_values(finished_directory, search_inputs):
    table, rng = read_table("data/scans.csv"), np.random.default_rng(0)
    is_test = table["fold"] == "0"
    table.loc[is_test, "label"] = rng.permutation(table["label"][is_test])
    for path in table["path"][is_test]:
        np.save(f"data/{path}", 5 * rng.normal(size=(45, 8)))
    table.to_csv("data/scans.csv", index=False)
    run_command(*COMMAND)
    actual, expected = read_output("trials"), read_output("trials", finished_directory)
    is_held_out = expected["held_out_fold"] == "0"
    pd.testing.assert_frame_equal(actual[is_held_out], expected[is_held_out])
    assert (actual["inner_loss"] != expected["inner_loss"])[~is_held_out].all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_resume_after_sigkill_with_more_trials_and_workers_is_identical(
    finished_directory, search_inputs, monkeypatch
):
    monkeypatch.setenv("KILL_AT_LINE", "14")  # the second epoch of a trial that TPE suggested
    assert wait_for_exit(start_forked(*COMMAND, "--study.trials=3")) == -signal.SIGKILL
    assert len(list(Path("out").rglob("last.ckpt"))) == 1
    killed_epoch = read_epoch_log()[-1]
    monkeypatch.delenv("KILL_AT_LINE")
    run_command(*COMMAND, "--study.workers=2")
    assert_same_outputs(finished_directory)
    assert sorted(read_epoch_log()) == sorted([*read_epoch_log(finished_directory), killed_epoch])


def test_changed_space_reuses_only_equal_runs(finished_directory, search_inputs, get_error_message):
    shutil.copytree(finished_directory / "out", "out")
    Path("epochs.log").touch()
    first = read_output("trials").query("trial == '1'").reset_index(drop=True)
    space = {key: [first[key][0]] for key in SETTINGS["study"]["space"]}
    command = *COMMAND, f"--study.space={json.dumps(space)}", "--study.trials=1"
    run_command(*command)
    assert read_output("trials")["inner_loss"].tolist() == first["inner_loss"].tolist()
    outer_keys = {path.name for path in Path("out/checkpoints").iterdir()}
    assert {line.split()[0] for line in read_epoch_log()} <= outer_keys
    for path in Path("out/logs/trials").iterdir():
        path.write_text("{")
    assert "not a valid trial record" in get_error_message(*command)


def test_failed_trials_do_not_end_the_search_and_divergence_is_not_retrained(search_inputs):
    space = {"model.optimizer.lr": [0.01, 1e30, -1], "model.network.group_count": [2, 3]}
    options = f"--study.space={json.dumps(space)}", "--study.trials=20", "--study.random_trials=20"
    run_command(*COMMAND, SINGLE_SPLIT, *options)
    trials = read_output("trials")
    for (lr, group_count), rows in trials.groupby(list(space)):
        expected = {"0.01": "^$", "1e+30": "diverged", "-1": "lr above 0"}[lr]
        expected = "^ValueError: .*divisible" if group_count == "3" else expected
        assert rows["failure"].str.contains(expected).all()
    assert len(trials.groupby(list(space))) == 6
    assert trials.query("chosen == 'True'")[list(space)].to_numpy().tolist() == [["0.01", "2"]]
    assert f"{(trials['failure'] != '').sum()} of 20 trials" in Path("out/report.html").read_text()
    expected_epochs = read_epoch_log()
    run_command(*COMMAND, SINGLE_SPLIT, *options)
    assert read_epoch_log() == expected_epochs
    pd.testing.assert_frame_equal(read_output("trials"), trials)
    assert len(list(Path("out").rglob("*.ckpt"))) == 1


def test_search_without_a_successful_trial_gives_one_error(search_inputs, get_error_message):
    options = "--study.base=[--config=gcjepa]", "--study.space={model.network.heads: [3, 5]}"
    Path("search.yaml").write_text(yaml.safe_dump({"study": SETTINGS["study"]}))
    message = get_error_message(*COMMAND, SINGLE_SPLIT, *options)
    assert "All 4 trials of the search without the test set failed" in message
    assert "--model.network.width is 128. Use a multiple of" in message


def test_variants_are_tuned_separately_on_inner_folds_and_compared(search_inputs):
    study = {
        "variants": {"long": ["--data.window=60"], "short": ["--data.window=20"]},
        "space": {"data.features.connectivity": ["fisher_z", "tangent"]},
        "base": ["--config=linear"],
        "objective": "auroc",
        "inner_folds": 2,
    }
    Path("search.yaml").write_text(yaml.safe_dump({"study": SETTINGS["study"] | study}))
    run_command(*COMMAND, SINGLE_SPLIT)
    best = read_output("trials").astype({"inner_auroc": float}).groupby("condition")["inner_auroc"]
    chosen = read_output("chosen_settings")
    assert chosen["inner_auroc"].astype(float).tolist() == best.max().tolist()
    windows = [json.loads(Path("out", n).read_text())["data"]["window"] for n in chosen["config"]]
    assert windows == [60, 20]
    assert read_output("comparisons")["comparison"].tolist() == ["long minus short"]


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        (["fold=0", "group=family"], "family"),
        (["fold=a", "folds=site"], "subject"),
        (["fold=0", "val_from_fold=0.5"], "subject"),
        (["fold=0", "label_share=0.5"], "subject"),
        (["fold=0", "train_on=direction=LR", "test_on=direction=RL"], "subject"),
        (["test=0.3"], "subject"),
        (["test=0.3", "by=scan"], "path"),
    ],
)
def test_inner_folds_partition_the_outer_training_groups(working_directory, options, unit):
    manifest = write_dataset(working_directory / "data", subjects=24)
    table = read_table(manifest).drop(columns="fold", errors="ignore")
    index = table["subject"].astype(int).rank(method="dense").astype(int) - 1
    table = table.assign(family=index // 2, site=np.where(index < 8, "a", "b"))
    table.assign(direction=np.where(index % 3, "LR", "RL")).to_csv(manifest, index=False)
    args = ["--config", str(find_config("transformer")), f"--data.source={manifest}"]
    config = RunParser([*args, *(f"--data.split.{option}" for option in options)]).run_config
    samples = load_samples(SourceConfig(str(manifest)))
    outer = create_split_plan(samples, config.data.split).splits
    is_labelled = (outer == "train") | ((outer == "val") & (not config.data.split.val_from_fold))
    inner = np.array(
        [
            create_split_plan(job.load_samples(), job.config.data.split).splits
            for job in create_trial_jobs(Job(config, "", ""), samples, 3)
        ]
    )
    assert ((inner == "test").sum(axis=0) == is_labelled).all()
    assert (
        inner[:, ~is_labelled] == np.where(outer == "pretrain", outer, "unused")[~is_labelled]
    ).all()
    assert all(pd.Series(splits).groupby(table[unit]).nunique().max() == 1 for splits in inner)


def test_sampler_approaches_the_minimum_and_avoids_failures():
    sampler, values = Sampler({"x": Range(0, 10)}, 0, 10), []
    for _ in range(50):
        values.append(x := float(sampler.suggest_settings()["x"]))
        sampler.report_cost(np.inf if x > 5 else abs(x - 2))
    assert np.median(np.abs(np.array(values[30:]) - 2)) < 1.5  # uniform draws give 3


def test_range_has_the_type_of_its_option_and_a_class_precedes_its_arguments():
    entries = {
        "model.network.heads": {"low": 1, "high": 2},
        "model.network.class_path": ["GraphTransformer"],
        "model.mixup": {"low": 0, "high": 1},
        "pretrain.pretext": [None],
    }
    space = SearchSpace(
        parse_dimensions(entries), RunParser([f"--config={find_config('gcn')}"]).run_config
    )
    config = space.parse_settings(Sampler(space.dimensions, 0, 1).suggest_settings())
    assert 0 < config.model.init_args["mixup"] < 1
    assert config.model.network_args["heads"] in (1, 2)


def test_shipped_search_plans_the_outer_folds(manifest):
    study = yaml.safe_load(find_config("studies/transformer_search").read_text())["study"]
    [condition] = NestedSearch(StudyConfig(**study), [f"--data.source={manifest}"]).conditions
    assert [job.config.data.split.fold for job in condition.jobs] == list("01234")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--study.space={data.split.seed: [0, 1]}", "can change the split"),
        ("--study.space={data.init_args.split.val: [0.1]}", "can change the split"),
        ("--study.space={data: [{split: {seed: 1}}]}", "cannot search data,"),
        ("--study.space.data.split.seed=[0, 1]", "cannot search data.split.seed"),
        ("--study.space={data.read.detrend: [true]}", "can change the data source"),
        ("--study.space={data.window: [20, 40]}", "long enough to be evaluated"),
        ("--study.space={config: [protocols/paper]}", "cannot search config"),
        ("--study.space={model.network.widht: [8]}", "widht"),
        ("--study.space={model.mixup: []}", "Use a list of choices, or a range"),
        ("--study.space={model.mixup: {low: 0, high: many}}", "Use finite numbers"),
        ("--study.space={model.mixup: {low: 1, high: 0}}", "Use a low below high"),
        ("--study.space={model.mixup: {low: 0, high: 1, log: true}}", "a low above 0"),
        ("--study.space={model.mixup: {low: 0, high: 1, step: 0.3}}", "divides high minus low"),
        ("--study.design=search", "need each other"),
        ("--study.trials=0", "--study.trials is 0"),
        ("--study.inner_folds=7", "6 training subject(s) are too few for 7 inner folds"),
        ("--model.init_args.optimizer.lr=0.1", "what this study searches"),
    ],
)
def test_invalid_search_is_rejected_before_any_run(
    search_inputs, get_error_message, option, expected
):
    assert expected in get_error_message(*COMMAND, option)
    assert not Path("out").exists()
