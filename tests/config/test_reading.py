import base64
import json
import math

import pytest

from truezero.config import read_config
from truezero.errors import ConfigError

CONFIG = {"train_batch_size": 8, "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000_000}, "_note": "é"}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "ds config.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(f"// tuned\n{TEXT}\n".replace("\n", newline).encode(encoding)) == CONFIG


def test_comments_and_trailing_commas(read):
    text = """{ # caf\xe9
      "train_batch_size": 8, // per update
      /* ZeRO */ "zero_optimization": {"stage": 2 /* for now */, "reduce_bucket_size": 5e8,},
      "_note": "\\u00e9",
    }"""
    assert read(text.encode("cp1252")) == CONFIG


def test_hjson_without_quotes_or_braces(read):
    assert read("a: auto\nb: {\n  c: /mnt/fast\n}\n") == {"a": "auto", "b": {"c": "/mnt/fast"}}


def test_python_literals_do_not_swallow_the_rest_of_the_line(read):
    config = read("{'a': True, 'b': None, 'c': .5, 'd': Infinity, 'stage': 3\n}")
    assert config == {"a": True, "b": None, "c": 0.5, "d": math.inf, "stage": 3}


def test_other_sources(tmp_path):
    (tmp_path / "ds.json").write_text(TEXT, encoding="utf-8")
    assert read_config(CONFIG) is CONFIG
    assert read_config(str(tmp_path / "ds.json")) == CONFIG
    assert read_config(TEXT) == CONFIG
    assert read_config(base64.urlsafe_b64encode(TEXT.encode()).decode()) == CONFIG


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"z": {\n"stage": 2,\n"stage": 3}}', "line 3, column 10: 'stage' is already set on line 2"),
        ('{"a": ' + "[" * 100_000, "line 1, column 38: nested more than 32 levels"),
        ('{"a":\n' * 33 + "1" + "}" * 33, "line 33, column 1: nested more than 32 levels"),
        ('{"a": "' + "x" * 2**20 + '"}', "over 1 MB"),
        ('{"a": {"b": 1}\n', "line 2.*ends early"),
        ('{"a": 1 /* no end', "ends inside a comment"),
        ('{"a": 1 "stage": 3}', "line 1, column 7.*missing comma"),
        ('{"a": , "b": 1}', "column 7: a value is missing"),
        ("{\n\u201cstage\u201d: 3}", "line 2.*plain quotes"),
        ('{"a": 1}\n{"b": 2}', "line 2"),
        ("```json\n{}\n```", "line 1.*Markdown fence"),
        ("[1, 2]", "one JSON object"),
        (" \n", "is empty"),
        (b"\xff\xfe{", "not text"),
    ],
    ids=range(14),
)
def test_refusals_give_the_place(read, content, message):
    with pytest.raises(ConfigError, match=f"ds config.json.*{message}"):
        read(content)


def test_missing_file_folder_and_wrong_type(tmp_path):
    for source, message in [("ds_config.json", "No such file"), (tmp_path, "Is a directory"), (None, "not NoneType")]:
        with pytest.raises(ConfigError, match=message):
            read_config(source)


def test_a_windows_path_with_single_backslashes(read):
    with pytest.raises(ConfigError, match="backslash must be doubled"):
        read(r'{"path": "C:\\data\logs"}')
