"""What is a secret, and what only sounds like one."""

import string
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrain import redaction
from distrain.config.changes import redacted_differences
from distrain.redaction import redact, redacted, register

SECRET = "made-up-7180425963"


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


def task(**arguments):
    return {"task": {"use": "a.py:A", **arguments}}


NAMES = "api_key apiKey APIKEY hf_token token use_auth_token password db_pass PGPASSWORD client_secret api_keys"
NAMES += " aws_secret_access_key aws_access_key_id wandb_key credentials x-api-key webhook_url"


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_known_by_its_name_at_any_depth(name):
    nested = task(**{name: "hunter"}, clients=[{"options": {name: ["hunter"]}}])
    assert redacted(nested) == task(**{name: "***"}, clients=[{"options": {name: ["***"]}}])


@pytest.mark.parametrize(
    "arguments",
    [
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"db": f"postgresql://me:{SECRET}@db:5432/rows"},
        {"db": f"redis://:{SECRET}@cache"},
        {"db": f"host=db user=me password={SECRET} dbname=rows"},
        {"store": f"AccountName=me;AccountKey={SECRET};EndpointSuffix=x"},
        {"url": f"https://data.example/rows?page=2&access_token={SECRET}"},
        {"url": f"https://data.example/rows?key={SECRET}"},
        {"url": f"https://{SECRET}@git.example/repo"},
        {"url": f"https://data.example/rows?X-Amz-Date=1&X-Amz-Signature={SECRET}"},
        {"auth": ["me", SECRET]},
        {"credentials": {"value": SECRET}},
        {"acme_key": SECRET, "acme_token": SECRET, "key": SECRET},
        {"password": 7180425963},
        {"api_key_backup": SECRET, "password_db": SECRET, "token_hf": SECRET, "github_pat": SECRET, "pg_pass": SECRET},
        {"keys": [SECRET], "tokens": {"hf": SECRET, "acme": SECRET}, "api_keys": {"judge": "7180425963"}},
        {"headers": [["Authorization", SECRET]], "more": [f"X-Api-Key: {SECRET}"]},
        {"env": [{"name": "API_KEY", "value": SECRET}]},
        {"options": ["-v", "--api-key", SECRET], "command": f"fetch --token {SECRET} --all"},
        {"account": f'{{"user": "me", "password": "{SECRET}"}}'},
        {"url": f"https://api.telegram.org/bot12:{SECRET}/sendMessage"},
        {"login": "hf_" + "7180425963" * 3},
    ],
    ids=str,
)
def test_a_secret_is_masked_wherever_an_argument_holds_it(arguments):
    assert "7180425963" not in str(redacted(task(**arguments)))


ORDINARY = {"tokenizer": "gpt2", "max_tokens": 512, "pad_token": "[PAD]", "eos_token": "endoftext", "label_key": "y"}
ORDINARY |= {"think_token": "<|think|>", "token": 50256, "special_tokens": ["<a>"], "key": "features.resnet50.layer4"}
ORDINARY |= {"secret_dim": 32, "author": "someone", "forward_pass": "twice", "pad_token_id": 0, "monkey": "capuchin"}
ORDINARY |= {"url": "http://host:8080/a@b?page=2", "db": "postgresql://me@db/rows", "password_file": "/run/pw"}
ORDINARY |= {"rule": "***", "cache_key": "0123456789abcdef", "use_auth_token": True, "yes_token": "Yes"}
ORDINARY |= {"session_key": "session_id", "client_key": "hospital"}
ORDINARY |= {"positive_token": "positive", "pool_token": "last_non_pad", "num_secrets": 5000, "secret": 42}
ORDINARY |= {"layer_key": "resnet50layer4", "s3_key": "rows/day20240101.parquet", "columns": ["password", "label"]}
ORDINARY |= {"api_key_env": "ACME_KEY_2", "token_model": "gpt2-medium", "flags": ["--use-auth", "--fast"]}


@pytest.mark.parametrize(("name", "value"), ORDINARY.items())
def test_an_ordinary_argument_is_shown_and_so_is_its_change(name, value):
    assert redacted(task(**{name: value})) == task(**{name: value})
    assert redacted_differences(task(**{name: value}), task(**{name: 0.5})) == [(f"task.{name}", value, 0.5)]


@pytest.mark.parametrize("value", ["cls", ["a", "b"], {"kind": "learned", "dim": 32}], ids=str)
def test_a_token_of_the_model_is_no_secret(value):
    assert redacted(task(token=value)) == task(token=value)


@pytest.mark.parametrize(("name", "values"), {"retries": (3, 5), "host": ("a", "b"), "port": (8000, 8001)}.items())
def test_a_setting_beside_a_password_is_not_free_to_change(name, values):
    old, new = (task(auth={"password": SECRET, name: value}) for value in values)
    assert redacted_differences(old, new) == [(f"task.auth.{name}", *values)]


def test_a_name_that_labels_a_set_or_a_curve_is_no_secret():
    config = {"data": {"valid": {"secret": "/rows.parquet"}}, "derived": {"token": "exp(loss)"}}
    assert redacted(config) == config


def test_of_a_url_only_the_password_is_free_to_change():
    old, rotated, moved = (task(db=f"mysql://me:{rest}") for rest in ("one@a/rows", "two@a/rows", "two@b/rows"))
    assert [change.is_secret for change in redacted_differences(old, rotated)] == [True]
    assert redacted_differences(old, moved) == [("task.db", "mysql://***@a/rows", "mysql://***@b/rows")]


@given(st.text(string.ascii_letters + string.digits + string.punctuation, min_size=4))
def test_no_way_of_quoting_a_secret_shows_it(ending):
    register(task(password=(secret := f"Zq7{ending}Zq7")))
    assert "Zq7" not in redact(f"cannot log in with {secret}, {secret!r}, {[secret]} or {quote(secret, safe='')}")
