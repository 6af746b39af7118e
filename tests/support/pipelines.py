"""Write small files and directories in the formats of neuroimaging pipelines."""

import itertools
import json

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel.cifti2 import BrainModelAxis, Cifti2Image, LabelAxis, ParcelsAxis, SeriesAxis

from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sources import SourceConfig, load_samples

REGION_NAMES = [f"LH_Vis_{number}" for number in range(1, 7)]
SUBJECTS, TASKS = ("sub-01", "sub-02"), ("nback", "rest")
RUNS = [(subject, task) for subject in SUBJECTS for task in TASKS]


def load_source(source, kind="series", **options):
    return load_samples(SourceConfig(str(source), kind, ReadOptions(**options)))


def concatenate_samples(samples):
    """Return all samples' frames, (frames, regions), without the other frames of their runs."""
    return np.vstack([samples.get_values(index) for index in range(len(samples))])


def generate_series(seed, frame_count=40, region_count=6):
    """Return (frames, regions) noise that round-trips through text. `seed` may be any object."""
    rng = np.random.default_rng(list(repr(seed).encode()))
    return rng.normal(size=(frame_count, region_count)).round(4).astype(np.float32)


def create_parent(path):
    """Create the parent directory of `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_tsv(path, values, names=None, **options):
    table = pd.DataFrame(values, columns=names)
    table.to_csv(create_parent(path), sep="\t", **{"index": False, "na_rep": "n/a"} | options)
    return path


def write_json(path, **metadata):
    create_parent(path).write_text(json.dumps(metadata))


def write_events(path, *events):
    return write_tsv(path, events, ["onset", "duration", "trial_type"])


def write_matlab_73(path, **variables):
    """Write MATLAB's -v7.3 format: a user block, reversed axes, and cells as references."""
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, list):
                cells = [file.create_dataset(f"#refs#/{i}", data=v.T) for i, v in enumerate(value)]
                file.create_dataset(name, data=[[c.ref] for c in cells], dtype=h5py.ref_dtype)
            else:
                file.create_dataset(name, data=np.transpose(value), compression="gzip")
            matlab_class = "cell" if isinstance(value, list) else "double"
            file[name].attrs["MATLAB_class"] = np.bytes_(matlab_class)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def create_surface_axis(vertices, hemisphere="left", size=20):
    return BrainModelAxis.from_surface(np.array(vertices), size, f"cortex_{hemisphere}")


def write_cifti(path, values, row_axis, column_axis):
    image = Cifti2Image(np.asarray(values, np.float32), (row_axis, column_axis))
    image.nifti_header.set_intent("ConnUnknown")
    image.to_filename(create_parent(path))
    return path


def create_parcels_axis(names):
    return ParcelsAxis.from_brain_models(
        [(name, create_surface_axis([i])) for i, name in enumerate(names)]
    )


def write_ptseries(path, values, names=REGION_NAMES, repetition_time=2.0):
    return write_cifti(
        path, values, SeriesAxis(0, repetition_time, len(values)), create_parcels_axis(names)
    )


def write_dtseries(path, values, brain_axis=None, repetition_time=0.72):
    """Write a dtseries. By default each region has two vertices, matching `write_dlabel`."""
    if brain_axis is None:
        values, brain_axis = np.repeat(values, 2, axis=1), create_surface_axis(range(12))
    return write_cifti(path, values, SeriesAxis(0, repetition_time, len(values)), brain_axis)


def write_dlabel(path, maps=None, brain_axis=None):
    """Write a dlabel atlas whose label table has an unused key, as published atlases do."""
    maps = [np.repeat(range(1, 7), 2)] if maps is None else maps
    table = {key: (name, (0, 0, 0, 1)) for key, name in enumerate(["???", *REGION_NAMES, "unused"])}
    labels = LabelAxis([f"map {number}" for number in range(len(maps))], table)
    return write_cifti(
        path, maps, labels, create_surface_axis(range(12)) if brain_axis is None else brain_axis
    )


VOLUME_LABELS = np.repeat(range(7), 4).reshape(7, 2, 2).astype(np.int16)


def write_volume_atlas(path, labels=VOLUME_LABELS, affine=None):
    nibabel.Nifti1Image(labels, np.eye(4) if affine is None else affine).to_filename(
        create_parent(path)
    )
    return path


def write_bold(path, values, repetition_time=2.0, unit="sec"):
    """Write a 4D NIfTI image with one column of `values` per region of `VOLUME_LABELS`."""
    voxels = np.column_stack([np.zeros(len(values)), values]).T[VOLUME_LABELS]
    image = nibabel.Nifti1Image(voxels.astype(np.float32), np.eye(4))
    image.header.set_zooms((1, 1, 1, repetition_time))
    image.header.set_xyzt_units("mm", unit)
    image.to_filename(create_parent(path))
    return path


def write_confounds(path, frame_count, non_steady_count=0):
    """Write an fMRIPrep confounds table, in which derivatives have no first value."""
    base_columns = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    base_columns += ["csf", "white_matter", "global_signal"]
    table = pd.DataFrame(
        generate_series(path.name, frame_count, len(base_columns)), columns=base_columns
    )
    for base in base_columns:
        table[f"{base}_derivative1"] = table[base].diff()
        table[f"{base}_power2"] = table[base] ** 2
        table[f"{base}_derivative1_power2"] = table[base].diff() ** 2
    table["framewise_displacement"] = np.where(np.arange(frame_count) == 20, 0.9, 0.1)
    table.loc[0, "framewise_displacement"] = np.nan
    table["cosine00"] = np.cos(np.pi * (np.arange(frame_count) + 0.5) / frame_count)
    for frame in range(non_steady_count):
        table[f"non_steady_state_outlier{frame:02d}"] = np.arange(frame_count) == frame
    write_json(path.with_suffix(".json"))
    return write_tsv(path, table.astype(float))


def write_xcpd(root, runs=RUNS, atlases=("Gordon",), values=generate_series):
    """Write two runs per task and their concatenation, each as TSV and as CIFTI."""
    for subject, task in runs:
        signals = {f"_run-{run}": values((subject, task, run)) for run in (1, 2)}
        for run, signal in (signals | {"": np.vstack(list(signals.values()))}).items():
            stem = f"{root}/{subject}/func/{subject}_task-{task}{run}"
            write_tsv(root / f"{stem}_outliers.tsv", [0] * len(signal), ["framewise_displacement"])
            write_tsv(root / f"{stem}_motion.tsv", signal[:, :2], ["trans_x", "trans_y"])
            write_json(root / f"{stem}_space-fsLR_desc-denoised_bold.json", RepetitionTime=2)
            for atlas in atlases:
                name = f"{stem}_space-fsLR_seg-{atlas}_den-91k_stat"
                write_tsv(root / f"{name}-mean_timeseries.tsv", signal, REGION_NAMES)
                write_ptseries(root / f"{name}-mean_timeseries.ptseries.nii", signal)
                write_tsv(root / f"{name}-coverage_bold.tsv", np.ones((6, 2)), ["Node", "coverage"])
                matrix = pd.DataFrame(signal, columns=REGION_NAMES).corr()
                relmat = root / f"{name}-pearsoncorrelation_relmat.tsv"
                write_tsv(relmat, matrix, index=True, index_label="Node")
    return root


def write_fmriprep(root, runs=RUNS, spaces=("MNI152NLin2009cAsym", "T1w"), frame_count=60):
    for subject, task in runs:
        stem, values = (
            f"{subject}/func/{subject}_task-{task}",
            generate_series((subject, task), frame_count),
        )
        write_confounds(
            root / f"{stem}_desc-confounds_timeseries.tsv", frame_count, non_steady_count=2
        )
        write_dtseries(root / f"{stem}_space-fsLR_den-91k_bold.dtseries.nii", values + 100)
        for space in spaces:
            write_bold(root / f"{stem}_space-{space}_desc-preproc_bold.nii.gz", values + 100)
            write_json(root / f"{stem}_space-{space}_desc-preproc_bold.json", RepetitionTime=2)
            write_volume_atlas(root / f"{stem}_space-{space}_desc-brain_mask.nii.gz")
    return root


def write_ev_files(directory):
    """Write the EV files of an HCP motor run: two blocks, cues, and the Sync timestamp."""
    files = {"lh": "2\t6\t1\n", "rf": "12.0 6 1\r\n", "cue": "0 3 1\n9 3 1\n", "Sync": "95.1\n"}
    for name, text in (files | {"t": ""}).items():
        create_parent(directory / f"{name}.txt").write_text(text)


def write_hcp(root, subjects=("100307", "100408")):
    for subject in subjects:
        results = root / subject / "MNINonLinear/Results"
        for run in ("tfMRI_MOTOR_LR", "tfMRI_MOTOR_RL", "tfMRI_WM_LR"):
            values = generate_series((subject, run))
            write_dtseries(results / run / f"{run}_Atlas_MSMAll.dtseries.nii", values)
            write_dtseries(results / run / f"{run}_Atlas.dtseries.nii", values * 2)
            write_bold(results / run / f"{run}.nii.gz", values * 3, 0.72)
            write_volume_atlas(results / run / f"{run}_SBRef.nii.gz")
            np.savetxt(
                results / run / "Movement_Regressors.txt", generate_series(run, 40, 12), "%10.6f"
            )
            if "MOTOR" in run:
                write_ev_files(results / run / "EVs")
        statistics = "tfMRI_WM/tfMRI_WM_hp200_s2_level2.feat/GrayordinatesStats/cope1.feat"
        write_dtseries(results / statistics / "cope1.dtseries.nii", generate_series(0, 2))
        write_dtseries(results / "tfMRI_WM/cope1.dtseries.nii", generate_series(0, 2))
    return root


def write_abide(root, strategies=("filt_noglobal",), subject_count=4):
    rows = [[0, 50002, 50002, "PITT", "no_filename", 1, 103]]
    for number in range(subject_count):
        name = f"Pitt_00500{number + 10}"
        rows.append(
            [number + 1, 50010 + number, 50010 + number, "PITT", name, 1 + number % 2, -9999]
        )
        for strategy in strategies:
            path = root / "cpac" / strategy / f"{name}_rois_cc200.1D"
            write_tsv(
                path, generate_series((name, strategy), 20, 30), [f"#{n}" for n in range(1, 31)]
            )
    columns = ["", "SUB_ID", "subject", "SITE_ID", "FILE_ID", "DX_GROUP", "FIQ"]
    table = pd.DataFrame(rows + rows[:1], columns=columns)
    table.to_csv(root / "Phenotypic_V1_0b_preprocessed1.csv", index=False)
    return root


def write_cpac(root, runs=RUNS, strategies=("default",)):
    """Write each strategy's series and matrices, and the series that are not of regions."""
    header = "#" + ",".join(f"Mean_{number}" for number in range(1, 7))
    for subject, task in runs:
        for number, strategy in enumerate(strategies, 1):
            values = generate_series((subject, task, strategy))
            stem = f"{subject}/func/{subject}_task-{task}_atlas-AAL_space-MNI_reg-{strategy}_desc"
            for name in ("Mean", "Voxel"):
                path = create_parent(root / f"{stem}-{name}{number}_timeseries.1D")
                np.savetxt(path, values, "%.4f", ",", header=header, comments="")
            for name in ("PearsonNilearn", "PartialNilearn"):
                np.savetxt(root / f"{stem}-{name}{number}_correlations.tsv", np.corrcoef(values.T))
    return root


def write_adhd200(root, diagnoses):
    """Write two sites in the Athena layout. Ids have leading zeros only in paths."""
    for site, numbers in {
        "KKI": range(0, len(diagnoses), 2),
        "NYU": range(1, len(diagnoses), 2),
    }.items():
        rows = [f"{10001 + number},{diagnoses[number]},-999" for number in numbers]
        phenotypes = create_parent(root / site / f"{site}_phenotypic.csv")
        phenotypes.write_text("\n".join(["ScanDir ID,DX,IQ", *rows]))
        for number, prefix in itertools.product(numbers, ("sfnwmrda", "snwmrda")):
            subject = f"{10001 + number:07d}"
            table = pd.DataFrame(generate_series((number, prefix))).add_prefix("Mean_200")
            table.insert(0, "Sub-brick", [f"{frame}[?]" for frame in table.index])
            table.insert(0, "File", "rest.nii.gz")
            name = f"{prefix}{subject}_session_1_rest_1_aal_TCs.1D"
            write_tsv(root / site / subject / name, table)
    return root


def get_subject_labels(samples):
    return list(zip(samples.get_column("subject"), samples.labels, strict=True))
