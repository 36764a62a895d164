"""Each command's options as the shell gives them: names and paths, never Python objects."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from seewell.errors import OptionError
from seewell.options import (
    DataOptions,
    DpoOptions,
    EvalOptions,
    ExportOptions,
    InspectOptions,
    ModelOptions,
    Options,
    RlOptions,
    SamplingOptions,
    SftOptions,
    Texts,
)


class RewardFlags(Options):
    reward: Texts = []  # noqa: RUF012 - pydantic copies defaults
    """file.py:function, or a built-in such as exact, contains, number or choice. Repeatable."""


class EnvironmentFlags(RewardFlags):
    env: str | None = None
    """file.py:Class, an environment with the methods reset and step."""


class RunFlags(RewardFlags):
    out: Path | None = None
    """The folder to write the run to. Required."""
    eval_data: Path | None = None
    """Rows to report the loss on, and the reward if there is one."""

    def folder(self) -> Path:
        if self.out is None:
            raise OptionError("--out is required: the folder to write the run to.")
        return self.out


class SftFlags(RunFlags, SftOptions):  # type: ignore[misc]
    pass


class DpoFlags(RunFlags, DpoOptions):  # type: ignore[misc]
    pass


class RlFlags(RunFlags, EnvironmentFlags, RlOptions):  # type: ignore[misc]
    pass


class EvalFlags(EnvironmentFlags, EvalOptions):  # type: ignore[misc]
    pass


class ScoreFlags(DataOptions, ModelOptions):
    out: Path | None = None
    """The JSON Lines file to write. Default: standard output."""
    resume: bool = False
    """Go on after the rows that a stopped job wrote to --out."""


class InspectFlags(InspectOptions):
    out: Path | None = None
    """Also write a page with thumbnails to this HTML file."""


class ExportFlags(ExportOptions):
    out: Path | None = None
    """The folder to write. Required."""


class GenerateFlags(SamplingOptions, ScoreFlags):
    prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """The text to answer. With DATA, the question for rows that have none."""
