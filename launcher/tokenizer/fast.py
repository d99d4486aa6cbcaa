"""A definition as a transformers tokenizer."""

from typing import Any

from tokenizers import Tokenizer

from launcher.tokenizer.definition import Definition, copy_backend
from launcher.tokenizer.library import import_transformers

_Base: Any = import_transformers().PreTrainedTokenizerFast


class PreTrainedTokenizerFast(_Base):
    """It has its base's name because `save_pretrained` records that, and every transformers must load the result."""

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012


class _Handover:
    """transformers deep-copies the backend that it is given, which writes and parses the whole vocabulary again."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend

    def __deepcopy__(self, memo: object) -> Tokenizer:
        return self.backend


def fast_tokenizer(definition: Definition) -> PreTrainedTokenizerFast:
    backend, settings = copy_backend(definition.backend), definition.settings
    template = settings.chat_template
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=_Handover(backend),
        chat_template=dict(template) if isinstance(template, dict) else template,
        additional_special_tokens=[
            text for text in settings.other_special_tokens if backend.token_to_id(text) is not None
        ],
        model_max_length=settings.given.get("model_max_length"),
        clean_up_tokenization_spaces=False,
        add_prefix_space=getattr(backend.pre_tokenizer, "add_prefix_space", False),
        **definition.roles,
    )
    # Set afterwards: given a name, transformers 5 looks the model up, on the hub if need be.
    tokenizer.name_or_path = str(definition.vocabulary.path.parent)
    return tokenizer
