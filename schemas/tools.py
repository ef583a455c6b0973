"""The configs of the commands that are no jobs."""

from recordmill.schemas.config import Config
from recordmill.schemas.reading import (
    ExportConfig,
    InputsConfig,
    InspectConfig,
    OverlapConfig,
    SalvageConfig,
    VerifyConfig,
)
from recordmill.schemas.report import ReportConfig
from recordmill.schemas.versions import CheckoutConfig, DiffConfig, PruneConfig, VersionsConfig

TOOL_CONFIGS: dict[str, type[Config]] = {
    "verify": VerifyConfig,
    "inspect": InspectConfig,
    "inputs": InputsConfig,
    "versions": VersionsConfig,
    "diff": DiffConfig,
    "checkout": CheckoutConfig,
    "prune": PruneConfig,
    "salvage": SalvageConfig,
    "report": ReportConfig,
    "overlap": OverlapConfig,
    "export": ExportConfig,
}
