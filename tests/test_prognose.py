"""`prognose fit` and `prognose predict`, against the libraries and on tables as people keep them."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sksurv import metrics
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv
from statsmodels.duration.hazard_regression import PHReg

import histolink
from histolink.errors import InputError
from histolink.outcome.survival import fitting
from histolink.outcome.survival.clinical import Table
from histolink.outcome.survival.cohort import Choice, read_cohort
from histolink.outcome.survival.curves import MEMBERS, design
from histolink.outcome.survival.horizon import horizon_risks
from histolink.outcome.survival.measures import Judge
from histolink.outcome.survival.saved import load
from histolink.results.files import file_digest
from support import save_field, snapshot, tissue

OUTCOME = ("--time", "months", "--event", "died")
QUICK = ("--models", "cox", "--folds", 2, "--penalty", 1)
TIMES = np.linspace(0, 100, 21)
FORMULA, MARKUP = "=1+2", "<script>alert($x^$)</script>"


def patients(count=200, seed=0):
    """Age and subtype set the hazard, and size does not. Times are whole months, so there are ties."""
    rng = np.random.default_rng(seed)
    age, subtype = rng.normal(60, 10, count).round(1), rng.choice(["luminal", "basal"], count, p=[0.7, 0.3])
    death = rng.exponential(80 * np.exp((60 - age) / 12 - 0.7 * (subtype == "basal")))
    followed = rng.uniform(20, 200, count)
    columns = {"patient": [f"P{row:03}" for row in range(count)], "age": age, "subtype": subtype}
    columns |= {"size": rng.integers(5, 60, count), "months": np.ceil(np.minimum(death, followed))}
    return pd.DataFrame(columns | {"died": (death <= followed).astype(int)})


def saved(table, folder, name="table.csv"):
    (folder / name).write_text(table if isinstance(table, str) else table.to_csv(index=False), encoding="utf-8")
    return folder / name


def read(path, time="months", event="died", *, happened=(), only=(), also=(), results=()):
    notes = []
    choice = Choice(only, also, (), images_only=False)
    return read_cohort(Table(path, [time, event], None), (time, event), happened, choice, results, notes), " ".join(
        notes
    )


def names(cohort):
    return [column.name for column in cohort.columns]


def diagnosed(folder, shares):
    """As `diagnose predict` writes it."""
    slides = [
        {"slide": f"{name}.svs", "patient": None, "probabilities": own and {"benign": 1 - own, "malignant": own}}
        for name, own in shares.items()
    ]
    folder.mkdir()
    summary = {"classes": ["benign", "malignant"], "tumour_class": "malignant", "slides": slides}
    (folder / "predictions.json").write_text(json.dumps(summary))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """All three models. One patient, one category and one column have awkward names, and one category is rare."""
    folder, table = tmp_path_factory.mktemp("prognose"), patients()
    table.loc[:1, "patient"], table.loc[2, "subtype"] = [FORMULA, MARKUP], "medullary"
    table = table.replace("basal", MARKUP).rename(columns={"size": FORMULA + MARKUP})
    return histolink.prognose_fit(saved(table, folder), folder / "model", time="months", event="died", folds=3)


@pytest.fixture
def new(model):
    return pd.read_csv(model.output.parent / "table.csv").drop(columns=["months", "died"])


@pytest.fixture
def fit(command, tmp_path):
    return lambda table, *options, status=0: command(
        "prognose", "fit", saved(table, tmp_path), *OUTCOME, *QUICK, *options, "-o", tmp_path / "fit", status=status
    )


@pytest.fixture
def predict(command, tmp_path, model):
    def run(table, *options, model=model.output, status=0):
        path = saved(table, tmp_path, "new.csv")
        return command("prognose", "predict", path, "--model", model, *options, "-o", tmp_path / "new", status=status)

    return run


@pytest.fixture
def cohort(tmp_path):
    return read(saved(patients(), tmp_path))[0]


@pytest.fixture(scope="module")
def metabric(data):
    return pd.read_csv(data / "metabric" / "metabric.csv")


def test_cox_equals_the_library_called_directly(fit):
    table = patients()
    table.loc[::9, "age"] = np.nan
    folder = fit(table).folder
    folds, outcome, scores = (
        pd.read_csv(folder / "patients.csv")["fold"],
        Surv.from_arrays(table.died, table.months),
        [],
    )
    for known in (folds != 1, folds != 2):
        numbers = table[["age", "size"]].fillna({"age": table.age[known].median()})
        inputs = (numbers / numbers[known].std(ddof=0)).assign(basal=table.subtype == "basal")
        direct = CoxPHSurvivalAnalysis(alpha=1, ties="efron").fit(inputs[known], outcome[known])
        scores.append(direct.score(inputs[~known], outcome[~known]))
    found = json.loads((folder / "metrics.json").read_text())["cox"]["c_index"]
    assert found["value"] == pytest.approx(np.mean(scores), abs=1e-4)
    assert 0.6 < found["low"] < found["value"] < found["high"]


def test_cox_curves_equal_the_librarys(cohort):
    ours = fitting.fit(cohort, np.ones(200, bool), TIMES, ["cox"], "none", 1, 0)
    inputs = design(ours.encoder, cohort.values)
    direct = CoxPHSurvivalAnalysis(alpha=1, ties="efron").fit(inputs, Surv.from_arrays(cohort.event, cohort.time))
    expected = np.array([curve(TIMES[1:]) for curve in direct.predict_survival_function(inputs)])
    assert ours.curves(cohort.values)["cox"][:, 1:] == pytest.approx(expected, abs=1e-4)


def test_hazard_ratios_are_not_shrunk_by_the_penalty_that_predicts(fit):
    table = patients()
    inputs = np.column_stack([table.age / table.age.std(ddof=0), table.subtype == "basal", table["size"]])
    direct = PHReg(table.months, inputs, table.died, ties="efron").fit()
    ratios = pd.read_csv(fit(table, "--penalty", 100).folder / "hazard_ratios.csv", index_col="predictor")
    expected = np.exp(np.column_stack([direct.params, direct.conf_int()]))[:2]
    assert ratios.loc[["age", "subtype"], ["hazard_ratio", "low", "high"]].to_numpy() == pytest.approx(expected, 0.01)
    assert ratios.term["subtype"] == "basal against luminal"
    assert 0 < ratios.p["age"] < 1e-7


def test_measures_equal_the_librarys(cohort):
    time, event, outcome = cohort.time, cohort.event, Surv.from_arrays(cohort.event, cohort.time)
    judge, risk, times = Judge(time, event, np.zeros(200, int)), cohort.values[:, 0].round(), np.array([24.0, 60.0])
    curves = np.exp(-np.exp(risk[:, None] / 12 - 5) * times / 80)
    assert judge.harrell(risk)[0] == pytest.approx(metrics.concordance_index_censored(event, time, risk)[0])
    assert judge.uno(risk, 100)[0] == pytest.approx(metrics.concordance_index_ipcw(outcome, outcome, risk, 100)[0])
    assert judge.auc(risk, 60)[0] == pytest.approx(metrics.cumulative_dynamic_auc(outcome, outcome, risk, [60])[0][0])
    assert judge.brier(curves, times)[0] == pytest.approx(
        metrics.brier_score(outcome, outcome, curves, times)[1].mean()
    )


def test_the_forest_of_arrays_equals_the_librarys(cohort, monkeypatch):
    made = []

    def recorded(*given, **options):
        made.append(RandomSurvivalForest(*given, **options))
        return made[0]

    monkeypatch.setattr(fitting, "RandomSurvivalForest", recorded)
    ours = fitting.fit(cohort, np.arange(200) < 150, TIMES, ["forest"], "none", None, 0)
    expected = made[0].predict_survival_function(design(ours.encoder, cohort.values), return_array=True)
    assert ours.curves(cohort.values)["forest"][:, made[0].unique_times_.astype(int)] == pytest.approx(
        expected, abs=1e-5
    )


def test_deephit_of_arrays_equals_the_librarys(model):
    from pycox.models import DeepHitSingle
    from torchtuples.practical import MLPVanilla

    ours, values = load(model.output).fit, np.array([[45.0, 0, 10], [75, 1, 40]])
    arrays, network = ours.models["deephit"], MLPVanilla(3, [256, 128, 64], 20, batch_norm=False)
    for number, layer in enumerate(own for own in network.modules() if isinstance(own, torch.nn.Linear)):
        layer.weight.data, layer.bias.data = (torch.tensor(arrays[f"{own}{number}"].T) for own in ("weight", "bias"))
    at_ends = DeepHitSingle(network, device="cpu").predict_surv(design(ours.encoder, values).astype(np.float32))
    expected = [np.interp(ours.times, np.linspace(0, ours.times[-1], 21), [1, *own]) for own in at_ends]
    assert ours.curves(values)["deephit"] == pytest.approx(np.array(expected), abs=1e-5)


def test_every_model_learns_and_the_report_explains_it(model):
    assert {*MEMBERS, "ensemble", "logistic_classifier", "svm_classifier", "tree_classifier"} < set(model.metrics)
    assert min(own["c_index"]["value"] for own in model.metrics.values()) > 0.6
    importance = pd.read_csv(model.output / "importance.csv", index_col="predictor")
    assert importance.idxmax().tolist() == ["age", "age"]
    assert (model.output / "report.html").read_text().count("data:image/png") == 4


def test_shuffled_outcomes_are_at_chance(tmp_path):
    table = patients(400)
    table[["months", "died"]] = table[["months", "died"]].sample(frac=1, random_state=0).to_numpy()
    found = histolink.prognose_fit(saved(table, tmp_path), tmp_path / "fit", time="months", event="died", folds=2)
    assert all(abs(own["c_index"]["value"] - 0.5) < 0.06 for own in found.metrics.values())


@pytest.mark.parametrize(("select", "models"), [("none", MEMBERS), ("lasso", ["cox"]), ("pca", ["cox"])])
def test_a_fit_learns_nothing_from_held_out_patients(cohort, select, models):
    known = np.arange(200) < 100
    cohort.columns[0].values[::7] = np.nan
    other = cohort._replace(
        time=np.where(known, cohort.time, 1),
        event=cohort.event | ~known,
        columns=[own._replace(values=np.where(known, own.values, 1 if own.levels else 900)) for own in cohort.columns],
    )
    first, second = (
        fitting.fit(own, known, TIMES, models, select, None, 0).curves(cohort.values) for own in (cohort, other)
    )
    assert all(np.array_equal(first[name], second[name]) for name in models)


def test_a_patient_sways_other_folds_and_not_their_own(fit):
    table = patients()
    before = pd.read_csv(fit(table).folder / "patients.csv")
    table.loc[0, "age"] = 300
    after = pd.read_csv(fit(table).folder / "patients.csv")
    changed = (before != after).filter(like="risk: ")[1:]
    is_mate = before.fold[1:] == before.fold[0]
    assert not changed[is_mate].any(axis=None)
    assert changed[~is_mate]["risk: cox"].mean() > 0.9


def test_classifiers_take_the_early_censored_for_neither_case_nor_control():
    rng = np.random.default_rng(0)
    death, followed, noise = (
        rng.exponential(60 / np.log(2), 1500),
        rng.uniform(0, 120, 1500),
        rng.normal(size=(1500, 1)),
    )
    risks = horizon_risks(noise, np.minimum(death, followed), death <= followed, 60, noise, 0)
    # Half die by 60. Counting the censored as controls gives 0.39, and dropping them 0.61.
    assert risks["logistic_classifier"].mean() == pytest.approx(0.5, abs=0.04)


def test_metabric_outcomes_are_left_out_unless_named(data):
    path, outcomes = data / "metabric" / "metabric.csv", {"rfs_months", "rfs_event", "vital_status"}
    cohort, notes = read(path, "os_months", "os_event")
    assert (len(cohort.time), cohort.event.sum(), len(cohort.columns)) == (1981, 1144, 15)
    assert not outcomes & set(names(cohort))
    assert all(f"{name} (an outcome)" in notes for name in outcomes)
    assert names(read(path, "rfs_months", "rfs_event")[0]) == names(cohort)
    assert names(read(path, "os_months", "os_event", also=["rfs_event"])[0]) == [*names(cohort), "rfs_event"]


def test_the_cbioportal_export_is_read_as_it_comes(data):
    path = data / "metabric" / "brca_metabric_clinical_data.tsv"
    cohort, notes = read(path, "Overall Survival (Months)", "Overall Survival Status")
    assert (cohort.patients[0], cohort.event.sum(), len(cohort.columns)) == ("MB-0000", 1144, 27)
    assert notes.count("(an outcome)") == 3


@pytest.mark.parametrize(
    "disguised",
    [
        lambda own: {"a": own.rfs_months, "b": own.rfs_event},
        lambda own: {"a": (own.rfs_months * 30.4).round(), "b": 1 - own.rfs_event},
        lambda own: {
            "a": (own.rfs_months / 12).round(1).where(own.rfs_event == 1),
            "b": own.pam50.where(own.rfs_event == 1),
        },
        lambda own: {"a": (own.age + own.os_months / 12).round().where(own.index % 3 > 0)},
        lambda own: {"a": own["npi"].where(own.os_event == 1), "b": np.log1p(own.os_months)},
        lambda own: {"a": own.vital_status, "b": own.rfs_event.map({0: "TUMOR FREE", 1: "WITH TUMOR"})},
    ],
    ids=["relapse", "in days", "only if it happened", "age at last visit", "gaps and logarithm", "words"],
)
def test_leaks_under_innocent_names_are_left_out(metabric, tmp_path, disguised):
    table = metabric[["age", "npi", "chemotherapy", "os_months", "os_event"]].assign(**disguised(metabric))
    assert names(read(saved(table, tmp_path), "os_months", "os_event")[0]) == ["age", "npi", "chemotherapy"]


def test_death_under_an_innocent_name_does_not_predict_relapse(metabric, tmp_path):
    table = metabric[["age", "rfs_months", "rfs_event"]].assign(a=metabric.os_months, b=metabric.os_event)
    assert names(read(saved(table, tmp_path), "rfs_months", "rfs_event")[0]) == ["age"]


def test_a_nameless_status_without_its_time_gets_a_warning(metabric, tmp_path):
    table = metabric[["age", "os_months", "os_event"]].assign(b=metabric.rfs_event)
    assert "another outcome would be: b." in read(saved(table, tmp_path), "os_months", "os_event")[1]


def test_honest_columns_raise_no_alarm(tmp_path):
    rng = np.random.default_rng(1)
    year, death = rng.integers(2000, 2020, 600), rng.exponential(2500, 600)
    followed = 12 * (2021 - year - rng.random(600))
    honest = {
        "year of diagnosis": year,
        "5-FU": rng.integers(0, 2, 600),
        "Oncotype recurrence score": rng.integers(0, 60, 600),
        "distant metastasis at diagnosis": rng.integers(0, 2, 600),
        "household": rng.choice(["living alone", "with family"], 600),
    }
    table = pd.DataFrame(honest | {"months": np.minimum(death, followed), "died": death < followed})
    assert names(read(saved(table, tmp_path))[0]) == list(honest)


def test_a_named_outcome_is_used_with_a_warning(fit):
    table = patients().assign(relapse=np.arange(200) % 2)
    result = fit(table, "--predictors", "age,relapse")
    assert pd.read_csv(result.folder / "importance.csv").predictor.tolist() == ["age", "relapse"]
    assert "inflate every figure: relapse" in result.err
    assert "inflate every figure: relapse" in (result.folder / "report.html").read_text()


def with_cell(column, value):
    table = patients().astype(object)
    table.loc[3, column] = value
    return table


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (with_cell("months", -4), (), "row 5: months is '-4', and a time cannot be negative"),
        (patients().assign(died=0), (), "has no events among 200 patients"),
        (patients(12), (), "a model needs 10"),
        (with_cell("died", 2), (), "row 5: died is '2', which is neither 0 nor 1"),
        (with_cell("age", "6o"), (), "row 5: age is '6o', which is not a number"),
        (with_cell("months", "1,204"), (), "row 5: months is '1,204', which may be thousands"),
        (with_cell("patient", "P000"), (), "P000 has different outcomes in rows 2 and 5"),
        (patients().rename(columns={"died": "censored"}), ("--event", "censored"), "may mean no event"),
        (patients(), ("--event", "dead"), "no column named 'dead'; it has: patient, age"),
        (patients(), ("--predictors", "died"), "cannot be predictors of themselves"),
        (patients(), ("--exclude", "age,subtype,size"), "no column to predict from"),
        (patients(), ("--images-only",), "needs --results"),
        (patients(), ("--horizon", 900), "--horizon must lie"),
        (patients(), ("--folds", 1), "--folds must be 2 or more"),
        (patients(), ("--models", "svm"), "--models takes cox, forest, deephit"),
    ],
)
def test_bad_input_gets_a_clear_message(fit, table, options, message):
    result = fit(table, *options, status=2)
    assert message in result.err
    assert not result.folder.exists()


def test_a_tiny_cohort_is_fitted_with_a_warning(fit):
    assert "events are few for 3 predictors" in fit(patients(18), "--models", "cox,forest,deephit").err


@pytest.mark.parametrize(
    "headings", [("OS_MONTHS", "OS_STATUS"), ("Overall Survival (Months)", "Overall Survival Status")]
)
def test_cbioportal_data_files_are_read_by_either_header(tmp_path, headings):
    table = patients()[["patient", "age", "months", "died"]]
    above = (
        "#Patient Identifier\tAge\tOverall Survival (Months)\tOverall Survival Status\n"
        "#Identifier\tAge at diagnosis\tMonths since diagnosis\tStatus\n#STRING\tNUMBER\tNUMBER\tSTRING\n#1\t1\t1\t1\n"
        "PATIENT_ID\tAGE\tOS_MONTHS\tOS_STATUS\n"
    )
    rows = table.assign(died=table.died.map({0: "0:LIVING", 1: "1:DECEASED"})).to_csv(
        sep="\t", index=False, header=False
    )
    text = above + rows + "P999\t[Not Available]\t[Not Available]\t0:LIVING\n"
    cohort, _ = read(saved(text, tmp_path, "data_clinical_patient.txt"), *headings)
    assert cohort.patients == table.patient.tolist()
    assert np.array_equal(np.column_stack([cohort.values, cohort.time, cohort.event]), table.iloc[:, 1:])


def test_numbered_rows_signs_and_repeated_patients(tmp_path):
    table = patients(40).assign(patient=[f"#{row}" for row in range(40)], er=["+", "-", "Positive.", "NEG"] * 10)
    cohort, notes = read(saved(pd.concat([table, table[:1]]).assign(ID=range(41)).iloc[:, [0, -1, -2, 4, 5]], tmp_path))
    assert cohort.patients == table.patient.tolist()
    assert [own.levels for own in cohort.columns] == [("positive", "negative")]
    assert "patients who have several: #0" in notes
    assert len(read(saved(table.rename_axis("#").reset_index(), tmp_path))[0].patients) == 40


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.integers(0, 5), st.text("0129.,-+e%# \"'\t\nNAinf", max_size=6)), max_size=6
    ),
    st.sampled_from(",;\t"),
)
def test_any_cells_give_a_sound_cohort_or_a_message(tmp_path_factory, edits, separator):
    grid = [line.split(",") for line in patients(40).to_csv(index=False).splitlines()]
    for row, column, text in edits:
        grid[row][column] = text
    path = saved("\n".join(map(separator.join, grid)), tmp_path_factory.getbasetemp())
    try:
        cohort, _ = read(path)
    except InputError as error:
        assert edits
        assert str(path) in str(error)
    else:
        assert np.isfinite(cohort.time).all() and cohort.time.min() >= 0 and not np.isinf(cohort.values).any()
        assert len(set(cohort.patients)) == len(cohort.time) == len(cohort.values)


def test_a_real_result_folder_is_joined_by_patient(tmp_path):
    drawn = {name: tissue(np.ones((200, 200), bool), seed=seed) for seed, name in enumerate(("P001", "P2", "X9"))}
    slides = [save_field(tmp_path / f"{name}_ER.png", own.pixels()) for name, own in drawn.items()]
    run = histolink.prelabel(slides, tmp_path / "results")
    scores = {row["slide"]: row["h_score"] for row in run.scores}
    cohort, notes = read(saved(patients(40), tmp_path), results=[run.output])
    found = cohort.columns[names(cohort).index("image: er h_score")].values
    assert found[1:3] == pytest.approx([scores["P001_ER.png"], scores["P2_ER.png"]])
    assert np.isnan(found).sum() == 38
    assert "not in the table, or are left out: X9_ER.png" in notes
    assert "38 patients have no slide" in notes
    outlines = histolink.prelabel(slides[:1], tmp_path / "outlines", marker="none")
    with pytest.raises(InputError, match="gives no image features"):
        read(tmp_path / "table.csv", results=[outlines.output])


def test_the_report_says_whether_images_add_anything(fit, predict, tmp_path):
    table = patients()
    telling = diagnosed(tmp_path / "telling", dict(zip(table.patient, [None, *table.age[1:] / 100], strict=True)))
    noise = diagnosed(tmp_path / "noise", dict(zip(table.patient, np.random.default_rng(0).random(200), strict=True)))
    assert "add nothing that can be shown" in (fit(table, "--results", noise).folder / "report.html").read_text()
    result = fit(table, "--results", telling, "--exclude", "age")
    assert "improve on the table alone" in (result.folder / "report.html").read_text()
    assert "1 patients have no slide with features, so theirs are imputed: P000" in result.err

    folder = fit(table, "--results", telling, "--images-only").folder
    assert "improve on chance" in (folder / "report.html").read_text()
    cases = table[["patient"]].rename(columns={"patient": "case"})
    risks = pd.read_csv(predict(cases, "--results", telling, model=folder).folder / "predictions.csv").risk
    assert np.isnan(risks[0]) and risks.corr(table.age, "spearman") > 0.999
    assert "needs image: malignant probability" in predict(cases, model=folder, status=2).err


def test_slides_that_cannot_be_joined_get_a_clear_message(fit, tmp_path):
    table = patients()
    strangers = diagnosed(tmp_path / "strangers", {"X1": 0.5})
    assert "(it has X1.svs; the table has P000" in fit(table, "--results", strangers, status=2).err
    dead = diagnosed(tmp_path / "dead", dict.fromkeys(table.patient[table.died == 1], 0.5))
    assert "gives the event away" in fit(table, "--results", dead, status=2).err
    (dead / "predictions.json").write_text("{")
    assert "predictions.json is damaged" in fit(table, "--results", dead, status=2).err


def test_curves_fall_and_the_ensemble_is_their_mean(model, new, tmp_path):
    path = saved(new, tmp_path)
    found = {
        use: histolink.prognose_predict(path, tmp_path / "new", model=model.output, use=use) for use in (*MEMBERS, None)
    }
    survival = found[None].survival
    assert survival == pytest.approx(np.mean([found[name].survival for name in MEMBERS], axis=0))
    assert (survival[:, 0] == pytest.approx(1)) and (np.diff(survival) <= 1e-9).all() and survival.min() >= 0
    written = pd.read_csv(tmp_path / "new" / "survival.csv")
    assert written.survival.to_numpy() == pytest.approx(survival.ravel(), abs=1e-6)
    at_horizon = pd.read_csv(tmp_path / "new" / "predictions.csv").survival_at_horizon
    assert at_horizon.tolist() == written.survival[written.time == 60].tolist()
    assert at_horizon.corr(new.age) < -0.6


def test_predict_names_what_it_cannot_use(predict, new):
    error = predict(new.replace("medullary", "lobular"), status=2).err
    assert "row 4: subtype is 'lobular', a category that the model has not seen; it knows luminal" in error
    assert (
        "lacks columns that the model needs: age, subtype"
        in predict(new.drop(columns=["age", "subtype"]), status=2).err
    )
    assert "--use takes cox" in predict(new, "--use", "svm", status=2).err
    new.loc[3:4, "age"], new.iloc[5, 1:] = [np.nan, 21_900], np.nan
    error = predict(new).err
    for note in ("as the commonest: P002.", "are imputed: P003.", "in another unit: P004.", "get no curve: P005."):
        assert note in error


def test_predict_never_replaces_the_model(command, model):
    before, table = snapshot(model.output), model.output.parent / "table.csv"
    assert (
        "would be lost"
        in command("prognose", "predict", table, "--model", model.output, "-o", model.output, status=2).err
    )
    assert snapshot(model.output) == before


def test_names_stay_text(model, predict, new):
    folder = predict(new).folder
    for path in (model.output / "report.html", folder / "report.html"):
        assert "<script>alert" not in path.read_text() and "&lt;script&gt;alert" in path.read_text()
    for path in (*model.output.glob("*.csv"), *folder.glob("*.csv")):
        assert path.read_text().count(FORMULA) == path.read_text().count(f"'{FORMULA}") > 0


def resaved(folder, arrays=None, **summary):
    """Changes a model and keeps its checksum true."""
    with np.load(folder / "model.npz") as stored:
        arrays = dict(stored) | (arrays or {})
    np.savez(folder / "model.npz", **arrays)
    summary = json.loads((folder / "prognosis.json").read_text()) | summary
    (folder / "prognosis.json").write_text(json.dumps(summary | {"sha256": file_digest(folder / "model.npz")}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "prognosis.json").unlink(), "it has no prognosis.json"),
        (lambda folder: (folder / "prognosis.json").write_text("[]"), "not a usable model folder"),
        (lambda folder: (folder / "model.npz").unlink(), "not a usable model folder"),
        (lambda folder: (folder / "model.npz").write_bytes(b"PK\x03\x04"), "not a usable model folder"),
        (lambda folder: np.savez(folder / "model.npz", times=TIMES), "is from another fit"),
        (lambda folder: resaved(folder, format_version=2), "a newer histolink wrote it"),
        (lambda folder: resaved(folder, horizon="soon"), "model or horizon"),
        (lambda folder: resaved(folder, {"forest.roots": np.array([10**9])}), "its forest is damaged"),
        (lambda folder: resaved(folder, {"cox.weights": np.full(3, np.nan)}), "its weights are not numbers"),
    ],
)
def test_a_damaged_model_is_refused(model, predict, new, tmp_path, damage, message):
    damage(folder := shutil.copytree(model.output, tmp_path / "model"))
    assert message in predict(new, model=folder, status=2).err


def test_loading_runs_no_code(model, predict, new, tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    resaved(folder := shutil.copytree(model.output, tmp_path / "model"), {"times": np.array([Toucher()])})
    assert "not a usable model folder" in predict(new, model=folder, status=2).err
    (folder / "model.npz").write_bytes(pickle.dumps(Toucher()))
    assert "not a usable model folder" in predict(new, model=folder, status=2).err
    assert not (tmp_path / "ran").exists()


def test_predict_needs_only_the_base_install(model, tmp_path):
    script = (
        "import sys, histolink; histolink.prognose_predict(*sys.argv[1:3], model=sys.argv[3]);"
        "print({'torch', 'sklearn', 'sksurv', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    paths = model.output.parent / "table.csv", tmp_path / "new", model.output
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True).strip() == "set()"
