"""Any other embedding model or reranker, run by its transformers class. Its batches have padding,
so a vector's last bits depend on its neighbours."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.models.files.checkpoint import Checkpoint
from tokenspool.worker.models.pooling.interface import Encoder, Work
from tokenspool.worker.tokens import Text

MOST_PADDING = 1.25  # The longest text of a batch, over its shortest.


class TransformersEncoder(Encoder):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, scores: bool) -> None:
        """If it `scores`, a text has one row, of one number."""
        self.kernels, self._scores, config = kernels, scores, checkpoint.config
        kind = AutoModelForTextEncoding if "t5" in config.model_type else AutoModel
        model, report = (AutoModelForSequenceClassification if scores else kind).from_pretrained(
            checkpoint.weights_folder,
            dtype=kernels.dtype,
            trust_remote_code=checkpoint.trust_remote_code,
            use_safetensors=True,
            output_loading_info=True,
        )
        # transformers would make them up. Only a classifier reads the pooler.
        if missing := sorted(
            name for name in report["missing_keys"] if scores or "pooler" not in name
        ):
            raise SetupError(f"the checkpoint has no tensor named {missing[0]}")
        self._model = model.to(kernels.device).eval()
        self._padding = getattr(config, "pad_token_id", None)
        self.hidden = 1 if scores else config.get_text_config().hidden_size

    def reserve(self, step_tokens: int) -> None:
        pass

    def run(self, texts: Sequence[Text], rows: Sequence[int] | None) -> Work:
        states: dict[int, Tensor] = {}
        for indices in self._of_like_length(texts):
            if states:
                yield
            outputs = self._run([texts[index] for index in indices])
            states |= {
                i: each[: len(texts[i].ids)] for i, each in zip(indices, outputs, strict=True)
            }
        joined = torch.cat([states[index] for index in range(len(texts))])
        return joined if self._scores or rows is None else joined[[*rows]]

    def _of_like_length(self, texts: Sequence[Text]) -> Iterator[list[int]]:
        """With no padding token, a classifier could not find where a shorter text ends."""
        alone = self._scores and self._padding is None
        batch: list[int] = []
        for index in sorted(range(len(texts)), key=lambda index: len(texts[index].ids)):
            if batch and (
                alone or len(texts[index].ids) > MOST_PADDING * len(texts[batch[0]].ids) + 4
            ):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _run(self, texts: list[Text]) -> Tensor:
        def padded(rows: list[Sequence[int]], filler: int = 0) -> Tensor:
            return pad_sequence([*map(torch.tensor, rows)], True, filler).to(self.kernels.device)

        inputs = {
            "input_ids": padded([text.ids for text in texts], self._padding or 0),
            "attention_mask": padded([[1] * len(text.ids) for text in texts]),
        }
        if texts[0].types:
            inputs["token_type_ids"] = padded([text.types for text in texts])
        outputs = self._model(**inputs)
        states: Tensor = outputs.logits[:, None] if self._scores else outputs.last_hidden_state
        return states
