"""Models that take images, pictures to show them, and what transformers makes of those."""

import base64
import copy
import functools
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from support.checkpoints import SMOL
from support.families import GEMMA4, GEMMA4_EXPERTS, random_wrapper
from support.replies import VOCABULARY

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def picture(seed, size=(96, 64)):
    """Blots of colour. No two seeds look alike."""
    blots = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def user(*items):
    """A message of texts and of images, which are pictures or the bytes of files."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image", "data": item if isinstance(item, bytes) else saved(item)}

    return {"role": "user", "content": [*map(part, items)]}


def pixel_bomb():
    """A PNG of 10 kB with 81 million pixels."""
    return saved(Image.new("1", (9000, 9000)))


class Kind(NamedTuple):
    model_type: str
    processor: str  # Its class in transformers, and that of its image half.
    image_processor: str
    pixels: dict  # Settings of the image half.
    tokens: dict  # The tokenizer's names for special tokens, with their text.
    ids: dict  # The names in config.json for some of those.
    written: str  # What the chat template writes for an image.
    text: dict | None = None
    vision: dict | None = None
    outer: dict | None = None
    whole: dict | None = None  # Settings of the whole processor.


_GEMMA_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
_GEMMA4 = Kind(
    "gemma4",
    "Gemma4Processor",
    "Gemma4ImageProcessorPil",
    {"max_soft_tokens": 70},
    _GEMMA_TOKENS | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    {f"{name}_id": name for name in _GEMMA_TOKENS},
    "<|image|>",
    whole={"feature_extractor": None, "video_processor": None},
)
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN = Kind(
    "qwen3_vl",
    "Qwen3VLProcessor",
    "Qwen2VLImageProcessorPil",
    {"patch_size": 16, "size": {"shortest_edge": 128 * 192, "longest_edge": 256 * 256}},
    _QWEN_TOKENS,
    {f"{name}_id": name for name in _QWEN_TOKENS},
    "<|vision_start|><|image_pad|><|vision_end|>",
    vision={"depth": 2, "deepstack_visual_indexes": [0, 1], "initializer_range": 0.15},
)
KINDS = {
    "smolvlm": Kind(
        "idefics3",
        "Idefics3Processor",
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 168}, "max_image_size": {"longest_edge": 56}},
        {"image_token": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"},
        {"image_token_id": "image_token"},
        "<image>",
        vision={"image_size": 56},
        whole={"image_seq_len": 4},
    ),
    "gemma3": Kind(
        "gemma3",
        "Gemma3Processor",
        "Gemma3ImageProcessorPil",
        {"size": {"height": 84, "width": 84}},
        _GEMMA_TOKENS,
        {f"{name}_index": name for name in _GEMMA_TOKENS},
        "<|image>",
        vision={"image_size": 84},
        outer={"mm_tokens_per_image": 36},
        whole={"image_seq_length": 36},
    ),
    "gemma4": _GEMMA4,
    "gemma4 with experts": _GEMMA4._replace(
        text=GEMMA4
        | GEMMA4_EXPERTS
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        | {"use_bidirectional_attention": "vision"}
    ),
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN._replace(model_type="qwen3_vl_moe"),
    "qwen3_5": _QWEN._replace(model_type="qwen3_5", vision={"initializer_range": 0.15}),
}


@functools.cache
def _tokenizer(**tokens):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL, extra_special_tokens=tokens)


def seeing_model(folder, name):
    """Write a random model of one of KINDS. Returns it as transformers runs it."""
    import transformers

    kind = KINDS[name]
    tokenizer = copy.copy(_tokenizer(**kind.tokens))
    tokenizer.chat_template = (
        "{% for each in messages %}<|im_start|>{{ each.role }}\n"
        "{% if each.content is string %}{{ each.content }}{% else %}"
        "{% for part in each.content %}"
        f"{{{{ part.text if part.type == 'text' else {json.dumps(kind.written)} }}}}"
        "{% endfor %}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
    )
    ids = {key: tokenizer.convert_tokens_to_ids(kind.tokens[at]) for key, at in kind.ids.items()}
    outer, text = ids | (kind.outer or {}), {"vocab_size": VOCABULARY} | (kind.text or {})
    model = random_wrapper(kind.model_type, kind.vision or {}, outer, **text)
    pixels = getattr(transformers, kind.image_processor)(**kind.pixels)
    for each in model, tokenizer, pixels:
        each.save_pretrained(folder)

    class WithoutVideo(getattr(transformers, kind.processor)):  # That half needs torchvision.
        def check_argument_for_proper_class(self, *_):
            pass

    parts = {"image_processor": pixels, "tokenizer": tokenizer, **(kind.whole or {})}
    return Peer(model, WithoutVideo(chat_template=tokenizer.chat_template, **parts))


def smolvlm_with_one_tile(folder):
    """The real weights. An image is one tile and not up to 17, since each takes seconds."""
    from tokenspool.worker.models.files.checkpoint import open_checkpoint

    folder.mkdir(exist_ok=True)
    for file in open_checkpoint(SMOLVLM).folder.iterdir():
        (folder / file.name).symlink_to(file)
    settings = json.loads((path := folder / "preprocessor_config.json").read_bytes())
    path.unlink()
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
    return folder


class Peer(NamedTuple):
    model: object
    processor: object

    @staticmethod
    def of(folder: Path | str, dtype="float32"):
        from transformers import AutoModelForImageTextToText, Idefics3Processor

        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        return Peer(model, Idefics3Processor.from_pretrained(folder))

    def inputs(self, *chats):
        def with_parts(message):
            is_text = isinstance(content := message["content"], str)
            return message | {
                "content": [{"type": "text", "text": content}] if is_text else content
            }

        chats = [[*map(with_parts, each)] for each in chats]
        parts = [[part for each in chat for part in each["content"]] for chat in chats]
        images = [[Image.open(io.BytesIO(p["data"])) for p in own if "data" in p] for own in parts]
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        return self.processor(text=texts, images=images, **options)

    def greedy(self, messages, count):
        """The prompt's ids, `count` more, and the logprobs of those."""
        inputs, more = (
            self.inputs(messages),
            {"return_dict_in_generate": True, "output_logits": True},
        )
        said = self.model.generate(
            **inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, **more
        )
        ids = said.sequences[0].tolist()
        return (
            ids[:-count],
            ids[-count:],
            [float(each.log_softmax(1).max()) for each in said.logits],
        )

    def text(self, messages, count):
        return self.processor.tokenizer.decode(
            self.greedy(messages, count)[1], skip_special_tokens=True
        )
