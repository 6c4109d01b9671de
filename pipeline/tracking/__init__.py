"""MLflow as a view of the DVC outputs. No result depends on it, and no other package imports MLflow."""

from .environment import DISABLE_TELEMETRY, override_environment

with override_environment(DISABLE_TELEMETRY):  # MLflow starts its telemetry client on import
    import mlflow  # noqa: F401
