import pytest

from pipeline import InputError
from pipeline.core.files import StoragePath, without_secrets

SECRETS = ["hush", "hush%2Fhush", "hush/hush+", "hush?hush", "hush@hush", "hush@Hush/hush", "#hush"]
# Nothing is sent to it: with a region and keys, opening an address asks no server.
OPTIONS = "?region=x&endpoint_override=127.0.0.1:1"


@pytest.mark.parametrize("secret", [*SECRETS, "hush:hush", "hush\nhush"])
@pytest.mark.parametrize("options", ["", OPTIONS])
def test_keys_and_options_are_left_out(secret, options):
    assert without_secrets(f"s3://KEY:{secret}@bucket/a.csv{options}") == "s3://bucket/a.csv"


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("s3://KEY@bucket", "s3://bucket"),
        ("s3://KEY:hush@bucket/me@home/a.csv", "s3://bucket/me@home/a.csv"),
        ("gs://bucket?endpoint_override=host:1&account=me@home", "gs://bucket"),
        ("https://me:hush@host:80/a.csv?token=hush", "https://host:80/a.csv"),
    ],
)
def test_the_rest_is_kept(address, shown):
    assert without_secrets(address) == shown


@pytest.mark.parametrize(
    "address", ["s3://bucket/12:00@home", "file:///C:/me@home", "what?.csv", "me:you@home/a.csv"]
)
def test_an_address_without_secrets_is_unchanged(address):
    assert without_secrets(address) == address


@pytest.mark.parametrize(
    "address", ["s3://KEY:hush/hush@b/a", "s3://KEY:hush\n@b", "x1://K:hush@b"]
)
def test_a_refused_address_is_quoted_without_them(address, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with pytest.raises(InputError) as refusal:
        StoragePath.of(address)
    assert "hush" not in str(refusal.value)


def test_a_path_and_its_children_are_shown_without_them():
    path = StoragePath.of(f"s3://KEY:hush@bucket/out{OPTIONS}") / "study.json"
    assert path.name == "s3://bucket/out/study.json"
    assert "hush" not in repr(path)
