"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

StudyOption = Annotated[Path | None, typer.Option("--study", help="The study's folder. Default: the current one.")]
ExperimentOption = Annotated[str | None, typer.Option("--experiment", help="Use this experiment's deployed model.")]
ModelOption = Annotated[Path | None, typer.Option("--model", help="Use an exported model. Needs no study.")]
PresetOption = Annotated[str | None, typer.Option(help="How to find tissue. Default: as the model's own slides.")]
MppOption = Annotated[float | None, typer.Option(min=0.05, max=50, help="µm/px, if absent or contradicted.")]
StrictOption = Annotated[bool, typer.Option("--strict", help="Exit with 1 if any slide is unusable.")]
ReasonOption = Annotated[str | None, typer.Option(help="Why, for audit_log.")]
PluginOption = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="A file or module that holds a plug-in. Repeat it for several.")
]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
