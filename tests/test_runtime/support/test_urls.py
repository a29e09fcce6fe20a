import pytest

from yolo_runtime.support.urls import without_secrets


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://host/live?token=ab@SECRET", "rtsp://host/live"),
        ("rtsp://host?token=ab@SECRET", "rtsp://host"),
        ("rtsp://me:SECRET@host:554/live?token=ab@SECRET#SECRET", "rtsp://host:554/live"),
        ("rtsp://me:SE@CRET@[::1]:554/live?token=a@SECRET", "rtsp://[::1]:554/live"),
        ("https://host/@birds/crow@2x.png", "https://host/@birds/crow@2x.png"),
        ("rtsp://host/user=me&password=SECRET&channel=1", "rtsp://host/user=me&password=...&channel=1"),
        ("rtsp://me:SE@CR/ET@host/live", "rtsp://...@host/live"),
        ("rtsp://me:SE?CRET@host/live", "rtsp://..."),
        ("rtsp://me:1234#CRET@host/live", "rtsp://..."),
        ("rtsp://me:SE/CR?ET@host/live", "rtsp://..."),
        ("rtsp://me:SE[CRET@host/live", "rtsp://..."),
    ],
)
def test_no_piece_of_a_password_or_token_is_shown(url, shown):
    assert without_secrets(url) == shown
