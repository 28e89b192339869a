"""The reporting checklists, and where a paper covers each of their items."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from wsi_assets.reports.wording import Row

Items = Sequence[tuple[str, str, str, str]]
TRIPOD: Items = (
    ("1", "Title", "", "Name the kind of study, the population and the outcome."),
    ("2", "Abstract", "", "Write it, by the checklist for abstracts."),
    ("3a", "Context", "", "Give the clinical setting, the reason for the model, and earlier models."),
    ("3b", "Intended use", "", "Say for whom it is, who would use it, and at what point of care."),
    ("3c", "Inequalities", "", "Say what is known of them."),
    ("4", "Objectives", "", "State them."),
    ("5a", "Sources of data", "Patients and slides", "Say where the data came from, and whom they represent."),
    ("5b", "Dates", "", "Give those of accrual and of follow-up."),
    ("6a", "Setting", "", "Describe the centres."),
    ("6b", "Eligibility", "Patients and slides", "Say how patients came to be in the sheet."),
    ("6c", "Treatments", "", "Describe any that matter."),
    ("7", "Data preparation", "Images", "Add staining, scanning, and all that was done before this study."),
    ("8a", "Outcome", "Outcome", "Say what the columns mean, in what unit, and how and when they were assessed."),
    ("8b", "Assessors of the outcome", "", "Describe them, where it took judgement."),
    ("8c", "Blinding of the outcome", "", "Say whether there was any."),
    ("9a", "Choice of predictors", "Images, Covariates", "Say why these were chosen."),
    ("9b", "Predictors", "Images, Covariates", "Say how and when they were measured, and whether blind."),
    ("9c", "Assessors of predictors", "", "Describe them, where it took judgement."),
    ("10", "Sample size", "Patients and slides", "Justify it."),
    ("11", "Missing data", "Patients and slides, Covariates, patients", ""),
    ("12a", "Use of the data", "Splits", ""),
    ("12b", "Handling of predictors", "Model, Covariates", ""),
    ("12c", "Building the model", "Model, Training, Selection, Covariates", "Add why, and all else that you tried."),
    ("12d", "Differences between centres", "Sites", ""),
    ("12e", "Measures of performance", "Statistics, Probabilities, Calibration", "Add any of clinical use."),
    ("12f", "Updating the model", "", "Say whether you changed anything after seeing test results."),
    ("12g", "Making predictions", "Predictions, Probabilities, Software", ""),
    ("13", "Class imbalance", "Training, Calibration", "Say why it was handled as it was, if at all."),
    ("14", "Fairness", "subgroups", "Say what you did about it, and why."),
    ("15", "Output and thresholds", "Predictions, Probabilities", "Give the reason for any threshold."),
    ("16", "Training against evaluation", "Splits, patients", "Name any difference in setting or definitions."),
    ("17", "Ethics", "", "Name the approval, and the consent or its waiver."),
    ("18a", "Funding", "", "Name it, and the funders' role."),
    ("18b", "Conflicts of interest", "", "Declare them."),
    ("18c", "Protocol", "", "Say where it is, or that there was none."),
    ("18d", "Registration", "", "Give it, or say that there was none."),
    ("18e", "Sharing data", "", "Say who can get them, and how."),
    ("18f", "Sharing code", "Software", "Say where study.toml and any plug-in can be found."),
    ("19", "Patient and public involvement", "", "Describe it, or say that there was none."),
    ("20a", "Flow of participants", "flow, patients", ""),
    ("20b", "Characteristics", "patients", "Add what the sheet lacks, such as dates and treatments."),
    ("20c", "Characteristics in evaluation", "patients", "Comment on any external cohort's differences."),
    ("21", "Numbers in each analysis", "Splits, Outcome, folds, ratios", "Add any others, from the table splits."),
    ("22", "The full model", "", "Share the folder that export --experiment writes, and give its terms."),
    ("23a", "Performance", "performance, horizons, calibration, decision, subgroup", "Add any subgroup that matters."),
    ("23b", "Performance between centres", "sites, by_site", ""),
    ("24", "Results of updating", "", "Report them, if there was any."),
    ("25", "Interpretation", "", "Give it, with fairness and earlier studies."),
    ("26", "Limitations", "", "Discuss them, beginning with any cautions in results.md."),
    ("27a", "Poor input in use", "", "Say how it should be found and handled."),
    ("27b", "What users must do", "", "Say what they must do and know."),
    ("27c", "Next steps", "", "Discuss them."),
)
"""Each item's number and topic, where a paper may cover it, and what the author must add even so.

The places are headings of the methods, and names of figures and tables.
"""
REMARK: Items = (
    ("1", "Marker and hypotheses", "", "State them, and which were set beforehand."),
    ("2", "Patients", "Patients and slides, patients", "Add their source, and how they came to be in the sheet."),
    ("3", "Treatments", "", "Describe them, and how they were chosen."),
    ("4", "Specimens", "", "Describe the material, and its preservation and storage."),
    ("5", "Assay", "Images, Model, Training", "Add staining, scanning, and whether it was blind to the outcome."),
    ("6", "Design and follow-up", "Patients and slides, results.md", "Add how cases were chosen, and the dates."),
    ("7", "Endpoints", "Outcome", "Say what the event is, and from when the time runs."),
    ("8", "Candidate variables", "Covariates, Hazard ratios", "Add any others that you examined."),
    ("9", "Sample size", "Outcome", "Give the reason for it."),
    ("10", "Statistical methods", "Statistics, Hazard ratios, Probabilities", ""),
    ("11", "Handling of the marker", "Predictions, Hazard ratios", ""),
    ("12", "Flow, and the events in each analysis", "flow, ratios, subgroup_ratios, folds", ""),
    ("13", "Distributions and missing values", "patients", "Add any standard variable that it lacks to subgroups."),
    ("14", "The marker against standard variables", "patients", ""),
    ("15", "Univariable analyses", "ratios, risk_groups, kaplan_meier", ""),
    ("16", "Multivariable analyses", "adjusted", ""),
    ("17", "The marker beside standard variables", "adjusted", "Check that the covariates have all the standard ones."),
    ("18", "Assumptions and validation", "results.md, ratios, performance, horizons", ""),
    ("19", "Interpretation and limitations", "", "Give them, beginning with any cautions in results.md."),
    ("20", "Implications", "", "Discuss them, for research and for care."),
)


def checklist(items: Items, headings: Collection[str], files: Mapping[str, str]) -> Iterator[Row]:
    """`files` gives, by each name under which an item may ask for it, the file's path."""
    for item, topic, sources, left in items:
        names = tuple(filter(None, sources.split(", ")))
        places = [f"Methods: {heading}" for heading in headings if heading.startswith(names)]
        places += dict.fromkeys(file for name in names for own, file in files.items() if own.startswith(name))
        status = "left to the author" if not places else "partly covered" if left else "covered"
        to_add = left or (None if places else "Describe it.")
        yield {"item": item, "topic": topic, "status": status, "where": "; ".join(places), "to add": to_add}
