"""What a checkpoint's small files mean for its jobs."""

import json
import shutil
import subprocess
import sys

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from support.checkpoints import tiny_model
from support.driving import assignment, drain, engine_for, result_of, unpack
from support.stack import ROOT
from tokenspool import Job, SetupError
from tokenspool.schemas.chunk import fold
from tokenspool.schemas.codec import encode_job
from tokenspool.worker.models.files.checkpoint import open_checkpoint

JOB = {"prompt": "Once", "max_tokens": 8, "seed": 1, "include": ["token_ids", "prompt_token_ids"]}
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def result_with(model, **changes):
    engine = engine_for(model)
    engine.start(assignment("job", JOB, **changes))
    return fold("job", unpack(drain(engine)["job"]))


def test_a_generation_config_fills_the_sampling_fields_that_a_job_leaves_out(folder, tiny_folder):
    recommended = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(recommended))
    ours = result_with(folder)
    prompt = AutoTokenizer.from_pretrained(folder)("Once", return_tensors="pt")
    [theirs] = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=8)
    assert ours.prompt_token_ids + ours.token_ids == theirs.tolist()

    plain = result_with(tiny_folder)
    assert plain != ours
    assert (
        result_with(folder, payload=encode_job(Job(**JOB, top_k=0, repetition_penalty=1))) == plain
    )
    assert result_with(folder, format=1) == plain


def test_a_generation_config_with_a_bad_value_is_refused_by_name(folder):
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(SetupError, match=r'generation_config\.json has a bad value: "top_p"'):
        engine_for(folder)


def test_a_template_that_is_only_in_chat_template_json_is_used(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "Q: {{ messages[0].content }}"}')
    job = {"messages": [{"role": "user", "content": "Hi"}], "echo": True, "max_tokens": 0}
    assert result_of(engine_for(folder), **job).prompt == "Q: Hi"


@pytest.mark.parametrize(
    "name",
    ["merges.txt", "added_tokens.json", "tokenizer.model", "additional_chat_templates/rag.jinja"],
)
def test_every_file_that_may_be_loaded_is_in_the_fingerprint(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    fingerprints = {open_checkpoint(str(folder)).fingerprint()}
    for content in "ab":
        (folder / name).write_text(content)
        fingerprints.add(open_checkpoint(str(folder)).fingerprint())
    assert len(fingerprints) == 3


def with_digits_in_threes(folder, model_type, special):
    """A tokenizer that has the token 202, so that its tokens show how 2025 was split."""
    vocabulary = [*pre_tokenizers.ByteLevel.alphabet(), "20", "202"]
    merges = [("2", "0"), ("20", "2")]
    backend = Tokenizer(models.BPE({each: id for id, each in enumerate(vocabulary)}, merges))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(LLAMA_3_SPLIT), "isolated")
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([split, as_bytes]),
        decoders.ByteLevel(),
    )
    tiny_model(folder, model_type)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "special", "format", "pieces"),
    [
        ("mistral", "</s>", 2, [b"2", b"0", b"2", b"5"]),
        ("llama", "[INST]", 2, [b"2", b"0", b"2", b"5"]),
        ("mistral", "</s>", 1, [b"202", b"5"]),
        ("mistral", "<|begin_of_text|>", 2, [b"202", b"5"]),
        ("llama", "</s>", 2, [b"202", b"5"]),
    ],
)
def test_mistrals_tokenizer_gets_mistrals_own_split(tmp_path, model_type, special, format, pieces):
    engine = engine_for(with_digits_in_threes(tmp_path, model_type, special))
    job = {"prompt": "2025", "max_tokens": 0, "include": ["prompt_pieces"]}
    engine.start(assignment("job", job, format=format))
    assert fold("job", unpack(drain(engine)["job"])).prompt_pieces == pieces


def test_a_rename_in_transformers_private_parser_stops_no_model_without_a_template(tiny_folder):
    script = f"""
import transformers.utils.chat_parsing.content_parsers as private
del private.TYPED_STRUCTURED_PARSERS
from support.driving import engine_for, result_of
print(result_of(engine_for({str(tiny_folder)!r}), prompt="Hi", max_tokens=3).completion_tokens)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
