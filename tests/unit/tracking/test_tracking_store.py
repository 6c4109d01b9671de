import pytest

from pipeline.tracking.store import TrackingStore, redact_password


@pytest.mark.parametrize(
    ("uri", "expected_directory"),
    [
        ("sqlite:///runs/mlflow.db", "runs/mlartifacts"),
        ("postgresql://127.0.0.1/runs", "mlartifacts"),
        ("mysql+pymysql://127.0.0.1/runs", "mlartifacts"),
        ("http://127.0.0.1:5000", None),
    ],
)
def test_artifact_location_is_in_the_project_except_for_a_server(
    uri, expected_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    expected = (tmp_path / expected_directory).as_uri() if expected_directory else None
    assert TrackingStore(tmp_path, tmp_path / "lock").artifact_location == expected


@pytest.mark.parametrize(
    ("uri", "text", "expected"),
    [
        ("http://ann:s3cret@127.0.0.1:80", None, "http://ann:***@127.0.0.1:80"),
        ("postgresql://ann:a%40b@127.0.0.1/db", "password a@b", "password ***"),
        ("postgresql://ann:one@two/3@127.0.0.1/db", 'no host "two"', 'no host "***"'),
        ("postgresql://127.0.0.1/db?password=s3cret&a=1", None, "postgresql://127.0.0.1/db?password=***&a=1"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Ds3cret%3B", None, "mssql+pyodbc:///?odbc_connect=PWD%3D***%3B"),
        ("http://127.0.0.1:5000/path", None, "http://127.0.0.1:5000/path"),
    ],
)
def test_redact_password_masks_raw_decoded_and_split_passwords(uri, text, expected):
    assert redact_password(text or uri, uri) == expected
